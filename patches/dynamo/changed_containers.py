"""Repeats a compile that has crashed because another thread changed a dict, set, list or deque that it had read.

Symptom: "Guard failed on the same frame it was created", an IndexError, or an InternalTorchDynamoError with
    "changed size during iteration", from code that runs well eagerly.
Cause: Dynamo reads a container as it traces, again as it builds the guards, and again as it tests them.
Upstream: no report known.
Remove: when Dynamo itself repeats a compile whose containers have changed.

If every attempt is disturbed, no guard on that container would last. The call then runs uncompiled, with one warning,
or raises as on stock torch if it has asked for fullgraph=True. A compile that succeeds is left alone.
"""

import _thread
import gc
import sys
from collections import deque
from types import MappingProxyType
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Failed, Return, Target, faults, for_the_program
from torchfix_fx.log import warn_once
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.dynamo.cache_entries import run_uncompiled
from torchfix_fx.patches.dynamo.shapes import Frame

DYNAMO, BUILDER = "torch._dynamo.convert_frame", "torch._dynamo.variables.builder"
ATTEMPTS = 3
CONTAINERS = (dict, set, list, deque, MappingProxyType)


class _Own(ThreadLocal):
    # By id, each container that this thread's compile has read, and what was in it then.
    read: dict[int, tuple[object, list[object]]] | None = None
    attempt = 1


def _contents(container: Any) -> list[object]:
    """It runs no method of a subclass, and no Python while it loops."""
    kind = type(container)
    if kind is MappingProxyType:
        (mapping,) = gc.get_referents(container)
        return _contents(mapping)
    if issubclass(kind, dict):
        return [*dict.keys(container), *dict.values(container)]
    return next((list(base.__iter__(container)) for base in (set, list, deque) if issubclass(kind, base)), [])


def _has_changed(container: object, before: list[object]) -> bool:
    return list(map(id, _contents(container))) != list(map(id, before))


def apply(edits: Edits) -> None:
    dynamo, own = sys.modules[DYNAMO], _Own()
    crashes = (dynamo.InternalTorchDynamoError, AssertionError, IndexError)

    @edits.surround(sys.modules[BUILDER].VariableBuilder.__call__)
    def note_contents(value: object) -> AroundHook:
        read = own.read
        if read is not None and issubclass(type(value), CONTAINERS) and id(value) not in read:
            read[id(value)] = (value, _contents(value))
        yield from ()

    @edits.surround(dynamo.ConvertFrameAssert.__call__)
    def repeat_if_changed(
        self: Any, frame: Frame, cache_entry: object, hooks: object, frame_state: object, skip: int
    ) -> AroundHook:
        if not _thread._count():  # Only the main thread exists.
            return None
        outer = own.read
        try:
            read = own.read = {}
            yield
            return None
        except Failed as failure:
            if not (
                isinstance(failure.error, crashes) and any(_has_changed(*each) for each in read.values())
            ):
                raise
            if (own.attempt == ATTEMPTS and self._one_graph) or faults.is_interruption(failure.error):
                raise
        finally:
            own.read = outer
        if own.attempt == ATTEMPTS:
            warn_once(
                f"a call of {frame.f_code.co_name} ran uncompiled, because another thread keeps changing a "
                "container that it reads. Pass it a copy, or the items that it needs."
            )
            return Return(run_uncompiled())
        try:
            own.attempt += 1
            return Return(for_the_program(self, frame, cache_entry, hooks, frame_state, skip=skip))
        finally:
            own.attempt -= 1


TARGETS = [
    Target(f"{DYNAMO}:ConvertFrameAssert.__call__", "self, frame, cache_entry, hooks, frame_state, skip"),
    Target(f"{DYNAMO}:InternalTorchDynamoError"),
    Target(f"{BUILDER}:VariableBuilder.__call__", "self, value"),
]
