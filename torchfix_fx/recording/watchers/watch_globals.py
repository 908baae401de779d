"""Watches the process-wide state that no patch can give to one thread."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import ExitStack

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import compiling_threads
from torchfix_fx.native import mutex
from torchfix_fx.recording import activities, journal, places
from torchfix_fx.recording.activities import Activity
from torchfix_fx.recording.watchers import calls, random_draws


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
    ended = []
    with mutex:
        change, now = _DtypeChange.open, torch.get_default_dtype()
        if change is None and now != before:
            _DtypeChange.open = _DtypeChange(before)
        elif change is not None and now == change.before:
            _DtypeChange.open = None
            change.listening.close()
            ended = change.findings()
    for found in ended:
        journal.add(found)


def _lasting_dtype_change() -> list[journal.Finding]:
    change = _DtypeChange.open
    return change.findings() if change and change.met_others else []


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
    random_draws.watch(edits)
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
