"""Watches the process-wide state that no patch can give to one thread."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from contextlib import ExitStack
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import compiling_threads, frames
from torchfix_fx.native import mutex
from torchfix_fx.patches.dynamo.seed_watch import is_on_the_shared_stream
from torchfix_fx.recording import activities, journal, places
from torchfix_fx.recording.activities import Activity, Compile
from torchfix_fx.recording.watchers import calls

WORK = ("compile", "backward-compile", "export")


class _DtypeChange:
    """The time for which the default dtype is not what it was."""

    open: _DtypeChange | None = None

    def __init__(self, before: object) -> None:
        self.before = before
        self.start = journal.finding(
            "default-dtype", f"set the default dtype to {torch.get_default_dtype()}", places.here()
        )
        # Otherwise, if it lasts, it is the program's set-up.
        self.met_others = bool(compiling_threads.others())
        self.calls = 0
        self.caller: tuple[str, str | None] | None = None
        self.listening = ExitStack()
        self.listening.enter_context(calls.on_others_calls(self.count_call))

    def count_call(self) -> None:
        with mutex:
            self.calls += 1
            self.caller = self.caller or (threading.current_thread().name, places.here())

    def findings(self) -> list[journal.Finding]:
        if self.caller is None:
            return []
        seconds, (thread, place) = time.time() - self.start.at, self.caller
        met = f"while {self.calls} compiled calls ran, the first on {thread}"
        message = f"{self.start.message} for {seconds:.2f} s, {met}"
        return [self.start._replace(message=message, seconds=seconds, other_thread=thread, other_place=place)]


def _watch_dtype() -> AroundHook:
    before = torch.get_default_dtype()
    yield
    with mutex:
        change, now = _DtypeChange.open, torch.get_default_dtype()
        if change is None and now != before:
            _DtypeChange.open = _DtypeChange(before)
        elif change is not None and now == change.before:
            _DtypeChange.open = None
            change.listening.close()
            for found in change.findings():
                journal.add(found)


def _lasting_dtype_change() -> list[journal.Finding]:
    change = _DtypeChange.open
    return change.findings() if change and change.met_others else []


_stream_users = weakref.WeakSet[threading.Thread]()  # The threads that have seeded or set a stream.


def _threads_at_work() -> list[str]:
    """The other threads that are known to use torch. torch doesn't record which of them draw."""
    me = threading.current_thread()
    with mutex:
        users = [thread.name for thread in _stream_users if thread is not me and thread.is_alive()]
        _stream_users.add(me)
    return [*users, *map(frames.name_of, compiling_threads.others())]


def _note_beside(kind: str, action: str, others: list[str], place: str | None = None) -> None:
    if others:
        message = f"{action} while {others[0]} was at work"
        journal.add(journal.finding(kind, message, place or places.here(), other_thread=others[0]))


def _watch_seeding() -> AroundHook:
    if not activities.own(*WORK) and is_on_the_shared_stream():
        _note_beside("seed-set", "seeded the random stream of all threads", _threads_at_work())
    yield


def _watch_replays(edits: Edits, streams: Any) -> None:
    @edits.surround(streams.set_rng_state)
    def watch(new_state: Any) -> AroundHook:
        if not is_on_the_shared_stream():
            return None
        if not isinstance(work := activities.own("compile"), Compile):
            if not activities.own(*WORK):
                _note_beside(
                    "draws-replayed", "set the random stream of all threads back", _threads_at_work()
                )
        elif ran := [thread.name for thread in work.clocks.moved()]:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                if streams is torch.random and not torch.equal(
                    torch.default_generator.get_state(), new_state
                ):
                    action = f"rewound the random stream after {work.description},"
                    _note_beside("draws-replayed", action, ran, work.place)
        yield


def _watch_overlaps(edits: Edits, block: object, kind: str, description: str) -> None:
    @edits.surround(block)
    def watch() -> AroundHook:
        for other in activities.of_others(kind)[:1]:
            activities.note_overlap(kind, f"began {description}", other)
        with activities.doing(Activity(kind, description, places.here()), is_finding=False):
            yield


def _watch_functional_call(module: object) -> AroundHook:
    kind, description = "shared-functional-call", f"running a {calls.name_of(module)} with other weights"
    for other in activities.of_others(kind):
        if other.subject is module:
            activities.note_overlap(kind, f"began {description}", other)
    with activities.doing(Activity(kind, description, places.here(), module), is_finding=False):
        yield


def apply(edits: Edits) -> None:
    edits.surround(torch.set_default_dtype)(_watch_dtype)
    edits.register(journal.unfinished, _lasting_dtype_change)
    edits.surround(torch.manual_seed)(_watch_seeding)
    _watch_replays(edits, torch.random)
    _watch_replays(edits, torch.cuda)
    edits.surround(torch.nn.utils.stateless._functional_call)(_watch_functional_call)
    _watch_overlaps(
        edits, torch.nn.attention.sdpa_kernel, "attention-backends", "using other attention backends"
    )
    jvp = sys.modules["torch._functorch.eager_transforms"]._jvp_with_argnums
    _watch_overlaps(edits, jvp, "forward-mode", "taking a forward-mode derivative")


TARGETS = [
    Target("torch:set_default_dtype"),
    Target("torch.nn.utils.stateless:_functional_call"),
    Target("torch.nn.attention:sdpa_kernel"),
    Target("torch._functorch.eager_transforms:_jvp_with_argnums"),
]
