"""Keeps a compile from undoing the default dtype, determinism and TF32 settings that other threads make.

Symptom: such a setting silently goes back, or the compile fails with "Global state changed".
Cause: a compile saves those process-wide settings, and restores them at its end.
Upstream: no report known.
Remove: when a compile restores only its own changes.

A compile that such a change overlapped may have traced with either value, so it is done again.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from torchfix_fx.editing import AroundHook, Edits, Failed, Return, Target, faults, for_the_program, mentions
from torchfix_fx.editing.probe import in_torch
from torchfix_fx.isolation import compiling_threads
from torchfix_fx.native import ThreadLocal, mutex
from torchfix_fx.patches.dynamo.shapes import GlobalState

DYNAMO = "torch._dynamo.convert_frame"
ATTEMPTS = 5
DTYPE, DETERMINISM, TF32 = "dtype", "determinism", "tf32"
SETTERS = {
    "torch.set_default_dtype": DTYPE,
    "torch.set_default_tensor_type": DTYPE,
    "torch.use_deterministic_algorithms": DETERMINISM,
    "torch.set_deterministic_debug_mode": DETERMINISM,
    "torch.set_float32_matmul_precision": TF32,
}
# The calls with which a compile restores them, in one release or another.
RESTORERS = {
    "torch.set_default_dtype": DTYPE,
    "torch.use_deterministic_algorithms": DETERMINISM,
    "torch._C._set_deterministic_algorithms": DETERMINISM,
    "torch._C._set_cublas_allow_tf32": TF32,
    "torch._C._set_fp32_precision_setter": TF32,
    "torch.backends._set_fp32_precision_state": TF32,
}


class _Start(NamedTuple):
    """How things stood when a compile began."""

    writes_ended: Counter[str]
    changes: int
    state: GlobalState


class _Own(ThreadLocal):
    compile: _Start | None = None
    attempt = 1


class _Journal:
    """Counts the writes that threads make outside their own compiles."""

    def __init__(self) -> None:
        self.own = _Own()
        self.writes_begun, self.writes_ended = Counter[str](), Counter[str]()
        self.changes = 0

    @contextmanager
    def writing(self, setting: str) -> Iterator[None]:
        if self.own.compile is not None:
            yield
            return
        before = sys.modules[DYNAMO].GlobalStateGuard()
        with mutex:
            self.writes_begun[setting] += 1
        try:
            yield
        finally:
            with mutex:
                self.writes_ended[setting] += 1
                self.changes += not before.check()

    @contextmanager
    def compiling(self) -> Iterator[_Start]:
        outer = self.own.compile
        try:
            with mutex:
                state = sys.modules[DYNAMO].GlobalStateGuard()
                self.own.compile = _Start(self.writes_ended.copy(), self.changes, state)
            yield self.own.compile
        finally:
            self.own.compile = outer

    def unless_others_wrote(self, setting: str, restore: Callable[..., object]) -> Callable[..., None]:
        def restore_own(*args: object, **kwargs: object) -> None:
            with mutex:
                start = self.own.compile
                if start is None or self.writes_begun[setting] == start.writes_ended[setting]:
                    restore(*args, **kwargs)

        return restore_own

    def may_explain_failure(self, start: _Start) -> bool:
        # The state also has settings with no Python setter, such as the thread count.
        others_at_work = compiling_threads.more_than_one or self.writes_begun != start.writes_ended
        return self.changes != start.changes or (others_at_work and not start.state.check())


def apply(edits: Edits) -> None:
    dynamo, journal = sys.modules[DYNAMO], _Journal()
    _note_writes(edits, journal)
    used = [call for call in RESTORERS if mentions(dynamo.preserve_global_state, call)]
    restorers = {call: journal.unless_others_wrote(RESTORERS[call], in_torch(call)) for call in used}
    edits.redirect(dynamo.preserve_global_state, restorers)

    @edits.surround(dynamo.ConvertFrameAssert.__call__)
    def repeat_if_disturbed(
        self: Any, frame: object, cache_entry: object, hooks: object, frame_state: object, skip: int
    ) -> AroundHook:
        may_repeat = journal.own.attempt < ATTEMPTS
        with journal.compiling() as start:
            try:
                yield
                if not may_repeat or journal.changes == start.changes:
                    return None
            except Failed as failure:
                if not (may_repeat and journal.may_explain_failure(start)) or faults.is_interruption(
                    failure.error
                ):
                    raise
        try:
            journal.own.attempt += 1
            return Return(for_the_program(self, frame, cache_entry, hooks, frame_state, skip=skip))
        finally:
            journal.own.attempt -= 1

    if hasattr(dynamo, "fullgraph_capture"):

        @edits.surround(dynamo.fullgraph_capture)
        def strict_export() -> AroundHook:
            with journal.compiling():
                yield


def _note_writes(edits: Edits, journal: _Journal) -> None:
    def note_calls(setter: object, setting: str) -> None:
        @edits.surround(setter)
        def note() -> AroundHook:
            with journal.writing(setting):
                yield

    for name, setting in SETTERS.items():
        note_calls(in_torch(name), setting)

    @edits.surround(torch.backends.cuda.cuBLASModule.__setattr__)
    def note_tf32(name: str) -> AroundHook:
        if name in ("allow_tf32", "fp32_precision"):
            with journal.writing(TF32):
                yield


TARGETS = [
    Target(f"{DYNAMO}:preserve_global_state", "fn"),
    Target(f"{DYNAMO}:ConvertFrameAssert.__call__", "self, frame, cache_entry, hooks, frame_state, skip"),
    Target(f"{DYNAMO}:GlobalStateGuard"),
    Target("torch:set_default_dtype", "d"),
    Target("torch:use_deterministic_algorithms", "mode, warn_only"),
    Target("torch.backends.cuda:cuBLASModule.__setattr__", "self, name, value"),
]
