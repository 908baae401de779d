"""Gives each thread its own value of a global, or of an attribute.

A patch declares such a global as a `Target` with an `idle` function, which makes a new thread's value from the
one that was found. So the probe stands the patch down if torch has renamed it.

Guarantees: reads run no Python inside torch's own functions. A generator that sets a global and restores it does
    both for the thread that started it. The module's dict holds the last write, as on stock torch.
Locks: none.
Not handled: a write straight into the module's dict, as by a copy of a function that was made from its source.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from types import FunctionType, NoneType
from typing import Any

from torchfix_fx.editing import Edits, Target
from torchfix_fx.editing.declaration import covers
from torchfix_fx.errors import StandDown
from torchfix_fx.isolation import blocks
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.native import ThreadLocal


def false(found: object) -> bool:
    return False


def seldom_true(found: object) -> bool:
    """For a flag that each compiled call reads. It is quicker to read than with `false`, and slower to write."""
    return False


def none(found: object) -> None:
    return None


def as_found(found: object) -> object:
    return found


def empty(found: object) -> object:
    return type(found)()


def holder_of(**idle: Callable[[], object]) -> Any:
    """An object whose `values` is another object on each thread, with these attributes."""

    class Values:
        def __init__(self) -> None:
            for name, make in idle.items():
                vars(self)[name] = make()

    class Holder(ThreadLocal):
        def __init__(self) -> None:
            self.values = Values()

    return Holder()


def _note_raised_flags(holder: Any) -> None:
    raised = type(holder).raised = set()
    kind: Any = type(holder.values)

    def write(values: object, name: str, value: object) -> None:
        raised.add((id(values), name))
        vars(values)[name] = value
        if value is False:
            raised.discard((id(values), name))

    kind.__setattr__ = write


def per_thread(edits: Edits, targets: Iterable[Target]) -> dict[str, Any]:
    """Give each thread its own value of the targets that have an `idle`. Returns each module's holder."""
    version, by_module = str(sys.modules["torch"].__version__), dict[str, dict[str, partial[object]]]()
    for target in targets:
        if target.idle is None or (expected := covers(target, version)) is False:
            continue
        name, namespace = target.path.partition(":")[2], vars(sys.modules[target.module])
        if name in namespace and not isinstance(namespace[name], (ContextVar, ThreadLocal)):
            by_module.setdefault(target.module, {})[name] = partial(target.idle, namespace[name])
        elif expected:  # A nightly may be on either side of the release that changed it.
            raise StandDown(f"{target.path} is not a plain global")
    holders = {}
    for module, idle in by_module.items():
        holder = holders[module] = holder_of(**idle)
        if all(make.func is seldom_true for make in idle.values()):
            _note_raised_flags(holder)
        for name in idle:
            # This thread keeps the containers, which others have imported. A flag may be another thread's.
            if type(getattr(holder.values, name)) not in (NoneType, bool, FunctionType):
                setattr(holder.values, name, vars(sys.modules[module])[name])
        edits.relocate(sys.modules[module], holder, *idle)
    return holders


class Inherited:
    """Lets a block's helpers have the value that it gives to one of a holder's attributes, while it is open.

    A helper catches up as it reads or writes. It doesn't inside a block of its own, which will restore what it saw.
    """

    def __init__(self, holder: Any, name: str) -> None:
        self.holder, self.name, self.note = holder, name, f"{name} inherited"

    def block(self, helpers_value: Callable[[], object], reaches_helpers: bool = True) -> Block:
        """The block of code that sets this attribute, and restores it."""
        kind = type(self.holder.values)
        if reaches_helpers and self.name not in vars(kind):
            setattr(kind, self.name, self)  # Only now, since it makes each read run Python.
        self._catch_up(self.holder.values)
        return Block({self: helpers_value}, "helpers" if reaches_helpers else "nobody")

    def __get__(self, values: object, kind: type | None = None) -> object:
        self._catch_up(values)
        return vars(values)[self.name]

    def __set__(self, values: object, value: object) -> None:
        self._catch_up(values)
        vars(values)[self.name] = value

    def _catch_up(self, values: object) -> None:
        state, block = vars(values), blocks.helped(self)
        followed, own_value = state.get(self.note, (None, None))
        if block is followed or values is not self.holder.values or blocks.own(self):
            return
        own_value = state[self.name] if followed is None else own_value
        make = block and block.values.get(self)
        state[self.note], state[self.name] = (block, own_value), make() if make else own_value


class ThreadAttribute(ThreadLocal):
    """A descriptor whose value each thread has for itself.

    With `idle`, a thread has one value for all instances. Without, it has one for each, and where it has not set
    one it finds what stock code would: the last that any thread set.
    """

    def __init__(self, name: str, idle: Callable[[], object] | None = None) -> None:
        self.name, self.by_instance = name, weakref.WeakKeyDictionary[Any, object]()
        self.for_all = [idle()] if idle else []

    def __get__(self, instance: Any, kind: type | None = None) -> object:
        if self.for_all:
            return self.for_all[0]
        if instance is None or self.name not in vars(instance):
            raise AttributeError(self.name)
        return self.by_instance.get(instance, vars(instance)[self.name])

    def __set__(self, instance: Any, value: object) -> None:
        if self.for_all:
            self.for_all[0] = value
        else:
            self.by_instance[instance] = vars(instance)[self.name] = value
