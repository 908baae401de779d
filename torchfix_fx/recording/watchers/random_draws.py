"""The part of watch-globals that watches the shared random stream.

torch doesn't record who draws, so these findings are only "possible", and stacks and clocks choose whom they name.
"""

from __future__ import annotations

import threading
import time
import weakref
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits
from torchfix_fx.isolation import compiling_threads, frames
from torchfix_fx.isolation.threads import CompileThread
from torchfix_fx.native import mutex
from torchfix_fx.patches.dynamo.seed_watch import is_on_the_shared_stream
from torchfix_fx.recording import activities, journal, places
from torchfix_fx.recording.activities import Compile

WORK = ("compile", "backward-compile", "export")
_WAITS = {"threading", "concurrent", "queue", "asyncio", "selectors", "multiprocessing", "socketserver"}
# When each thread last seeded the stream, or saved or set its state, as a checkpoint does.
_last_use = weakref.WeakKeyDictionary[threading.Thread, float]()


def _note_use() -> None:
    with mutex:
        _last_use[threading.current_thread()] = time.monotonic()


def _only_waits(thread: threading.Thread) -> bool:
    """A pool's idle worker does, and so does a main thread that has handed its work to others."""
    stack = frames.stack_of(thread.ident or 0)
    called = next((stack[:depth] for depth, frame in enumerate(stack) if places.is_users(frame)), None)
    if called is None:
        return stack.is_whole and not any(frames.package_of(frame) == "torch" for frame in stack)
    return thread is threading.main_thread() and any(frames.package_of(frame) in _WAITS for frame in called)


def _likeliest_victim(threads: list[threading.Thread] | None = None) -> threading.Thread | None:
    """Of these threads, or else of those that are known to use torch. The latest user of the stream comes first."""
    with mutex:
        used = dict(_last_use)
    if threads is None:
        callers = compiling_threads.others()
        threads = [each for each in threading.enumerate() if each in used or each.ident in callers]
    threads = [each for each in threads if not isinstance(each, CompileThread)]
    threads = sorted(threads, key=lambda each: -used.get(each, 0))
    return next(
        (each for each in threads if each is not threading.current_thread() and not _only_waits(each)), None
    )


def _note(kind: str, action: str, victim: threading.Thread | None, place: str | None = None) -> None:
    if victim is not None:
        message = f"{action} while {victim.name} was at work"
        journal.add(journal.finding(kind, message, place or places.here(), other_thread=victim.name))


def _watch_seeding() -> AroundHook:
    if not activities.own(*WORK) and is_on_the_shared_stream():
        _note_use()
        _note("seed-set", "seeded the random stream of all threads", _likeliest_victim())
    yield


def _watch_saving() -> AroundHook:
    if not activities.own(*WORK) and is_on_the_shared_stream():
        _note_use()
    yield


def _states(generators: Any) -> list[bytes]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        return [bytes(generator.get_state().tolist()) for generator in generators]


def _watch_replays(edits: Edits, streams: Any) -> None:
    def generators() -> Any:
        return [torch.default_generator] if streams is torch.random else torch.cuda.default_generators

    @edits.surround(streams.set_rng_state)
    def watch() -> AroundHook:
        if not is_on_the_shared_stream():
            return None
        action, victim, place = "set the random stream of all threads back", None, None
        if isinstance(work := activities.own("compile"), Compile):
            action, place = f"rewound the random stream after {work.description},", work.place
            victim = _likeliest_victim(work.clocks.moved())
        elif not activities.own(*WORK):
            _note_use()
            victim = _likeliest_victim()
        if victim is None or (streams is torch.cuda and _is_capturing()):
            return None
        before = _states(generators())
        yield
        if _states(generators()) != before:
            _note("draws-replayed", action, victim, place)


def _is_capturing() -> bool:
    """A generator's state can't be read then."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def watch(edits: Edits) -> None:
    edits.surround(torch.manual_seed)(_watch_seeding)
    edits.surround(torch.get_rng_state)(_watch_saving)
    _watch_replays(edits, torch.random)
    _watch_replays(edits, torch.cuda)
