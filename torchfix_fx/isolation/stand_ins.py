"""Turns temporary, process-wide monkey patches into ones that only their own thread sees.

A slot is a place that gets patched, such as `builtins.max` or `nn.Module.__call__`. A cover is one thread's
replacement for it. While a slot has covers it holds a stand-in, which acts as the calling thread's
replacement, or else as the original. The last cover to go puts the original back.
"""

from __future__ import annotations

import builtins
import inspect
import itertools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torchfix_fx.editing.modules import PassesForModule
from torchfix_fx.hook import ThreadLocal
from torchfix_fx.isolation import forks

Owner = dict[str, Any] | type
MATH = vars(math)
_ABSENT = object()


class _Own(ThreadLocal):
    def __init__(self) -> None:
        self.viewer = object()  # Whose covers this thread sees.


own = _Own()
lock = forks.new_lock()
# Asked in turn what a thread with no cover should call in place of the original. None means no opinion.
lenders: list[Callable[[Slot, object], Any]] = []
_open: dict[int, dict[str, Slot]] = {}  # By the owner's id.
# A stand-in that somebody has stored serves again when its slot is next covered.
# These references have no callbacks, in which an interrupt would be lost.
_stand_ins: dict[tuple[int, str], weakref.ref[StandIn]] = {}
_PRUNE_AT = 1000
_serial_numbers = itertools.count()


class Slot:
    """A module's global."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.covers: tuple[Cover, ...] = ()
        self.before, self.original = self.read()

    def read(self) -> tuple[object, Any]:
        """What the slot itself holds, and what its name means."""
        before = self.owner.get(self.name, _ABSENT)
        return before, getattr(builtins, self.name) if before is _ABSENT else before

    def write(self, value: object) -> None:
        if value is _ABSENT:
            self.owner.pop(self.name, None)
        else:
            self.owner[self.name] = value

    def open(self) -> Slot:
        """Put the stand-in in place. Returns the slot that it belongs to."""
        key = (id(self.owner), self.name)
        stand_in = _stand_ins[key]() if key in _stand_ins else None
        was_put_back = stand_in is self.original  # By code that saved it during an earlier cover.
        if stand_in is None or not (was_put_back or slot_of(stand_in).original is self.original):
            if len(_stand_ins) >= _PRUNE_AT:
                for dead in [each for each, reference in _stand_ins.items() if reference() is None]:
                    del _stand_ins[dead]
            stand_in = StandIn(self)
            _stand_ins[key] = weakref.ref(stand_in)
        slot = _open.setdefault(id(self.owner), {})[self.name] = slot_of(stand_in)
        slot.before = slot.original if was_put_back else self.before
        slot.write(stand_in)
        return slot

    def close(self) -> None:
        self.write(self.before)
        slots = _open.get(id(self.owner), {})
        slots.pop(self.name, None)
        if not slots:
            _open.pop(id(self.owner), None)

    def own_cover(self) -> Cover | None:
        viewer = own.viewer
        for cover in reversed(self.covers):
            if cover.viewer is viewer:
                return cover
        return None

    def seen(self) -> Any:
        cover = self.own_cover()
        return seen(self.original) if cover is None else cover.replacement

    def to_call(self, instance: object = None) -> Any:
        if cover := self.own_cover():
            return cover.replacement
        for lender in lenders if self.covers else ():
            if (lent := lender(self, instance)) is not None:
                return lent
        return seen(self.original)


class _MethodSlot(Slot):
    def read(self) -> tuple[object, Any]:
        return vars(self.owner).get(self.name, _ABSENT), inspect.getattr_static(self.owner, self.name)

    def write(self, value: object) -> None:
        if value is not _ABSENT:
            setattr(self.owner, self.name, value)
        elif self.name in vars(self.owner):
            delattr(self.owner, self.name)


class _MathSlot(Slot):
    """torch keeps math's functions in tables, so here the module answers, with the very objects."""

    def open(self) -> Slot:
        _open.setdefault(id(MATH), {})[self.name] = self
        if type(math) is not _Math:
            math.__class__ = _Math
        return self

    def close(self) -> None:
        if len(_open.get(id(MATH), ())) <= 1:
            math.__class__ = ModuleType
        super().close()


class _Math(ModuleType, metaclass=PassesForModule):
    def __getattribute__(self, name: str) -> Any:
        value = ModuleType.__getattribute__(self, name)
        slot = _open.get(id(MATH), {}).get(name)
        return slot.to_call() if slot and slot.original is value else value


class StandIn:
    """Passes for what the calling thread should find in its slot."""

    __slots__ = ("__weakref__", "_slot")

    def __init__(self, slot: Slot) -> None:
        object.__setattr__(self, "_slot", slot)

    @property
    def __call__(self) -> Any:  # A property, so that the call itself has no frame of ours.
        return slot_of(self).to_call()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        target = slot_of(self).to_call(instance)
        return target.__get__(instance, owner) if hasattr(type(target), "__get__") else target

    def __getattribute__(self, name: str) -> Any:
        if name in ("__reduce_ex__", "__prepare_scriptable__"):
            return object.__getattribute__(self, name)
        return getattr(seen(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(seen(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(seen(self), name)

    def __eq__(self, other: object) -> bool:
        return bool(seen(self) == seen(other))

    def __hash__(self) -> int:
        return hash(slot_of(self).original)

    def __repr__(self) -> str:
        return repr(seen(self))

    def __prepare_scriptable__(self) -> Any:
        return original_of(self)

    def __reduce_ex__(self, protocol: object) -> Any:
        """Pickle as the original would, with no mention of this package."""
        original = original_of(self)
        home = sys.modules.get(getattr(original, "__module__", ""))
        if getattr(home, getattr(original, "__name__", ""), None) is self:
            return original.__name__
        return operator.getitem, ([original], 0)


def slot_of(stand_in: StandIn) -> Slot:
    return object.__getattribute__(stand_in, "_slot")


def seen(value: Any) -> Any:
    """What a stand-in means to this thread. Anything else is returned as it is."""
    return slot_of(value).seen() if type(value) is StandIn else value


def original_of(value: Any) -> Any:
    return original_of(slot_of(value).original) if type(value) is StandIn else value


class Cover:
    """One thread's replacement for a global or a method. FX's patcher can use it as a record."""

    __slots__ = ("name", "owner", "replacement", "serial_number", "slot", "viewer")

    def __init__(self, owner: Owner, name: str, replacement: Any) -> None:
        self.owner, self.name, self.replacement = owner, name, seen(replacement)
        self.viewer, self.serial_number = own.viewer, next(_serial_numbers)
        self.slot: Slot | None = None

    def patch(self) -> None:
        with lock:
            if self.slot is None:
                slot = open_slots(self.owner).get(self.name)
                self.slot = slot or new_slot(self.owner, self.name).open()
                self.slot.covers += (self,)

    def revert(self) -> None:
        with lock:
            if (slot := self.slot) is not None:
                self.slot = None
                slot.covers = tuple(cover for cover in slot.covers if cover is not self)
                if not slot.covers:
                    slot.close()

    __enter__ = patch

    def __exit__(self, *error: object) -> None:
        self.revert()


def new_slot(owner: Owner, name: str) -> Slot:
    if owner is MATH:
        return _MathSlot(owner, name)
    return Slot(owner, name) if isinstance(owner, dict) else _MethodSlot(owner, name)


def open_slots(owner: object) -> dict[str, Slot]:
    return _open.get(id(owner), {})


@contextmanager
def viewing_as(viewer: object) -> Iterator[None]:
    """See another thread's covers."""
    mine = own.viewer
    try:
        own.viewer = viewer
        yield
    finally:
        own.viewer = mine


@contextmanager
def finishing_cleanup() -> Iterator[None]:
    """If an interrupt cuts the block's own cleanup short, drop the covers that it has left."""
    first = next(_serial_numbers)
    try:
        yield
    except BaseException:
        _drop(lambda cover: cover.viewer is own.viewer and cover.serial_number > first)
        raise


def _drop(is_stale: Callable[[Cover], bool]) -> None:
    with lock:
        for slot in [slot for slots in _open.values() for slot in slots.values()]:
            for cover in filter(is_stale, slot.covers):
                cover.slot = slot
                cover.revert()
            if not slot.covers:
                slot.close()


forks.after_fork.append(lambda: _drop(lambda cover: cover.viewer is not own.viewer))
