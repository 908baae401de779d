"""Gives each block its own replacement for a function that torch or a library replaces for the whole process.

    thread A: symbolic_trace(m)  ->  dispatcher  ->  FX's hook
    thread B: m(x)               ->  dispatcher  ->  the original

A slot is such a place, as `builtins.max` or `nn.Module.__call__`. It holds a dispatcher while any block overrides it.

Guarantees: the last override to end puts the original back, in whatever order they end. A dispatcher that somebody
    has stored goes on working, also for later overrides. What a program assigns over one becomes the original.
Locks: writers hold the overrides' lock. Readers take none.
Not handled: `vars(nn.Module)["__call__"]` shows the dispatcher meanwhile. A thread that saves that method and
    puts it back removes the dispatcher.
"""

from __future__ import annotations

import builtins
import inspect
import math
import operator
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torchfix_fx.editing.modules import PassesForModule
from torchfix_fx.isolation.blocks import Block, this_thread
from torchfix_fx.native import overrides_lock

Owner = dict[str, Any] | type
MATH = vars(math)
_ABSENT = object()
# Asked in turn what a thread with no override should call in place of the original. None means no opinion.
lenders: list[Callable[[Slot, object], Any]] = []
_math_slots: dict[str, Slot] = {}


class Slot:
    """A module's global, or a class's method."""

    # Other threads then find the dispatcher on the class too, so that one which saves the method and puts it back
    # doesn't remove the dispatcher. It can't be so for FX's slots, since Dynamo tests those methods' identity.
    is_often_swapped = False

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.users = owner, name, set[Block]()
        self.before = self.original = _held(owner, name)
        if self.before is _ABSENT:
            self.original = inspect.getattr_static(owner if isinstance(owner, type) else builtins, name)

    def open(self) -> None:
        self._write(Dispatcher(self))

    def close(self) -> None:
        self._write(self.before)

    def _write(self, value: object) -> None:
        is_class = isinstance(self.owner, type)
        if value is not _ABSENT:
            (setattr if is_class else operator.setitem)(self.owner, self.name, value)
        elif _held(self.owner, self.name) is not _ABSENT:
            (delattr if is_class else operator.delitem)(self.owner, self.name)

    def _successor(self) -> Slot | None:
        """The slot that is now in the place of this closed one."""
        held = _held(self.owner, self.name)
        slot = slot_of(held) if type(held) is Dispatcher else self
        return slot if slot.users and slot.original is self.original else None

    def override(self) -> Any:
        """This thread's, or None."""
        for block in reversed(this_thread.own):
            if (found := block.values.get(self)) is not None:
                return found
        for block in reversed(this_thread.helped):
            if (found := block.values.get(self)) is not None and not getattr(block, "only_lends", False):
                return found
        return None

    def resolve(self) -> Any:
        found = self.override()
        return resolve(self.original) if found is None else found

    def to_call(self, instance: object = None) -> Any:
        if not self.users and (successor := self._successor()) is not None:
            return successor.to_call(instance)
        if (found := self.override()) is not None:
            return found
        for lender in lenders if self.users else ():
            if (found := lender(self, instance)) is not None:
                return found
        return resolve(self.original)


class _MathSlot(Slot):
    """torch keeps math's functions in tables, so here the module answers, with the very objects."""

    def open(self) -> None:
        _math_slots[self.name] = self
        if type(math) is not _Math:
            math.__class__ = _Math

    def close(self) -> None:
        super().close()
        if _math_slots.get(self.name) is self:
            del _math_slots[self.name]
        if not _math_slots:
            math.__class__ = ModuleType


class _Math(ModuleType, metaclass=PassesForModule):
    # Triton lets a kernel name a global whose type `is` ModuleType, or one that has this mark.
    __triton_builtin__ = True

    def __getattribute__(self, name: str) -> Any:
        if name == "__dict__":
            view = View(MATH, Slot.to_call)
            return MATH if view == MATH else view
        value, slot = ModuleType.__getattribute__(self, name), _math_slots.get(name)
        return slot.to_call() if slot and slot.original is value else value


class View(dict[str, Any]):
    """A copy of a namespace as this thread sees it, safe to walk while others override. Assignments go through."""

    def __init__(self, namespace: dict[str, Any], pick: Callable[[Slot], Any] = Slot.resolve) -> None:
        self.namespace = real_namespace(namespace)
        with overrides_lock:
            super().__init__(self.namespace)
            slots = _math_slots if self.namespace is MATH else {}
            self.update({name: pick(slot) for name, slot in slots.items() if slot.original is self.get(name)})
        if Dispatcher in set(map(type, self.values())):
            self.update({name: resolve(value) for name, value in self.items()})

    def __setitem__(self, name: str, value: object) -> None:
        self.namespace[name] = value
        super().__setitem__(name, value)


def real_namespace(owner: Any) -> Any:
    return owner.namespace if type(owner) is View else owner


def slot_at(owner: Owner, name: str) -> Slot:
    """The slot that is in place there, or else a new one. The caller holds the overrides' lock."""
    held = _held(owner, name)
    if owner is MATH:
        slot = _math_slots.get(name)
        return slot if slot and slot.original is held else _MathSlot(owner, name)
    slot = slot_of(held) if type(held) is Dispatcher else None
    return slot if slot and slot.owner is owner and slot.name == name else Slot(owner, name)


def _held(owner: Owner, name: str) -> Any:
    return (vars(owner) if isinstance(owner, type) else owner).get(name, _ABSENT)


class Dispatcher:
    """Passes for what the calling thread should find in its slot."""

    __slots__ = ("__weakref__", "_slot")

    def __init__(self, slot: Slot) -> None:
        object.__setattr__(self, "_slot", slot)

    @property
    def __call__(self) -> Any:  # A property, so that the call itself has no frame of ours.
        return slot_of(self).to_call()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        slot = slot_of(self)
        target = slot.to_call(instance)
        may_be_put_back = instance is None and slot.is_often_swapped and slot.users
        if may_be_put_back and target is slot.original and type(target) is FunctionType:
            return self
        return target.__get__(instance, owner) if hasattr(type(target), "__get__") else target

    def __getattribute__(self, name: str) -> Any:
        if name in ("__reduce_ex__", "__prepare_scriptable__"):
            return object.__getattribute__(self, name)
        return getattr(resolve(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(resolve(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(resolve(self), name)

    def __eq__(self, other: object) -> bool:
        return bool(resolve(self) == resolve(other))

    def __hash__(self) -> int:
        return hash(slot_of(self).original)

    def __repr__(self) -> str:
        return repr(resolve(self))

    def __prepare_scriptable__(self) -> Any:
        return original_of(self)

    def __reduce_ex__(self, protocol: object) -> Any:
        """Pickle as the original would, with no mention of this package."""
        original = original_of(self)
        home = sys.modules.get(getattr(original, "__module__", ""))
        if getattr(home, getattr(original, "__name__", ""), None) is self:
            return original.__name__
        return operator.getitem, ([original], 0)


def slot_of(dispatcher: Dispatcher) -> Slot:
    return object.__getattribute__(dispatcher, "_slot")


def resolve(value: Any) -> Any:
    """What a dispatcher means to this thread. Anything else is returned as it is."""
    return slot_of(value).resolve() if type(value) is Dispatcher else value


def original_of(value: Any) -> Any:
    return original_of(slot_of(value).original) if type(value) is Dispatcher else value
