"""Turns torch's temporary, process-wide monkey patches into ones that only their own thread sees.

While any thread covers a slot such as `builtins.max` or `nn.Module.__call__`, the slot holds a stand-in.
It gives that thread its replacement, and all others the original. The last one out puts the original back.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchfix_fx import threads
from torchfix_fx.edits import PassesForModule

Table = dict[int, list["Cover"]]  # id(original) -> one thread's covers of it, newest last
_ABSENT = object()
_MATH = vars(math)


class _Own(threading.local):
    def __init__(self) -> None:
        self.table: Table = {}


own = _Own()
lock = threads.new_lock()
# Both are for good: Dynamo's guards, and user code, may hold on to a stand-in.
originals: dict[int, Any] = {}  # id(stand-in) -> original
_stand_ins: dict[int, Callable[..., Any]] = {}  # id(original) -> stand-in
# id(namespace or class) -> name -> what was there, and who covers it now.
_slots: dict[int, dict[str, tuple[object, list[Cover]]]] = {}
# The symbolic tracers at work, and their tables, for the threads that traced code hands proxies to.
lenders: dict[int, tuple[Any, Table]] = {}


class Cover:
    """One thread's replacement for a module global or a method. FX's patcher can use it as a record."""

    __slots__ = ("name", "original", "owner", "replacement", "table")

    def __init__(self, owner: dict[str, Any] | type, name: str, replacement: Any) -> None:
        self.owner, self.name, self.replacement = owner, name, replacement
        self.table: Table | None = None

    def patch(self) -> None:
        with lock:
            if self.table is None:
                slots = _slots.setdefault(id(self.owner), {})
                if self.name in slots:
                    self.original: Any = slots[self.name][1][0].original
                else:
                    self.original, before = _put_stand_in(self.owner, self.name)
                    slots[self.name] = (before, [])
                slots[self.name][1].append(self)
                self.table = own.table
                self.table.setdefault(id(self.original), []).append(self)

    def revert(self) -> None:
        with lock:
            if self.table is not None:
                self.table[id(self.original)].remove(self)
                self.table, slots = None, _slots[id(self.owner)]
                before, covers = slots[self.name]
                covers.remove(self)
                if not covers:
                    del slots[self.name]
                    if not slots:
                        del _slots[id(self.owner)]
                    _put_back(self.owner, self.name, before)

    __enter__ = patch

    def __exit__(self, *error: object) -> None:
        self.revert()


def _put_stand_in(owner: dict[str, Any] | type, name: str) -> tuple[Any, object]:
    """Returns the original, and what the slot itself held."""
    if owner is _MATH:
        if type(math) is not _Math:
            math.__class__ = _Math
        return _MATH[name], None
    if isinstance(owner, dict):
        before = owner.get(name, _ABSENT)
        original = original_of(getattr(builtins, name) if before is _ABSENT else before)
        owner[name] = stand_in_for(original)
    else:
        before, original = vars(owner).get(name, _ABSENT), original_of(inspect.getattr_static(owner, name))
        setattr(owner, name, _Method(original))
    return original, before


def _put_back(owner: dict[str, Any] | type, name: str, before: object) -> None:
    if owner is _MATH:
        if id(_MATH) not in _slots:
            math.__class__ = ModuleType
    elif isinstance(owner, dict):
        owner.pop(name, None) if before is _ABSENT else owner.update({name: before})
    else:
        delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


def stand_in_for(original: Any) -> Callable[..., Any]:
    """The stand-in for a global: a function, since a dict can't answer differently for each thread."""
    key = id(original)
    if key in _stand_ins:
        return _stand_ins[key]

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        covers = own.table.get(key) or (lenders and _lent_table(args, kwargs).get(key))
        return (covers[-1].replacement if covers else original)(*args, **kwargs)

    # The marks by which FX and TorchScript know to look behind a wrapper.
    vars(stand_in).update(_fx_already_patched=True, __prepare_scriptable__=lambda: original)
    with lock:
        originals[id(_stand_ins.setdefault(key, stand_in))] = original
    return _stand_ins[key]


class _Math(ModuleType, metaclass=PassesForModule):
    """The stand-in for math's functions. Others get the originals, which torch keeps in tables and tests."""

    def __getattribute__(self, name: str) -> Any:
        value = ModuleType.__getattribute__(self, name)
        covers = own.table.get(id(value))
        if not covers and lenders and name[0] != "_" and (caller := sys._getframe().f_back):
            proxy_class = sys.modules["torch.fx.proxy"].Proxy
            proxies = [each for each in list(caller.f_locals.values()) if issubclass(type(each), proxy_class)]
            covers = _lent_table(proxies).get(id(value))
        return covers[-1].replacement if covers else value


class _Method:
    """The stand-in for a method. Others get the original itself, whose identity Dynamo tests."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        original = self.original
        if covers := own.table.get(id(original)):
            return covers[-1].replacement.__get__(instance, owner)
        method = original.__get__(instance, owner)
        if not lenders or original.__name__ == "__getattr__" or not _is_being_traced(instance):
            return method

        def call_for_lender(*args: Any, **kwargs: Any) -> Any:
            mine, lent = own.table, _lent_table(args, kwargs)
            if not lent.get(id(original)):
                return method(*args, **kwargs)
            own.table = lent
            try:
                return self.__get__(instance, owner)(*args, **kwargs)
            finally:
                own.table = mine

        return call_for_lender


def _is_being_traced(module: object) -> bool:
    if threads.is_compiling_here() or type(module).__hash__ is None:
        return False
    return any(
        module in (getattr(tracer, "submodule_paths", ()) or ()) for tracer, _ in list(lenders.values())
    )


def _lent_table(*arguments: object) -> Table:
    """A call with a tracer's proxies is part of that trace, whichever thread makes it."""
    proxy = sys.modules["torch.fx._symbolic_trace"]._find_proxy(*arguments)
    return {} if proxy is None else lenders.get(id(proxy.tracer), (None, {}))[1]


def original_of(value: Any) -> Any:
    return value.original if type(value) is _Method else originals.get(id(value), value)


def as_seen_here(value: Any) -> Any:
    """What a stand-in means to this thread. Anything else is returned as it is."""
    original = original_of(value)
    covers = own.table.get(id(original)) if original is not value else None
    return covers[-1].replacement if covers else original


def is_covered_here(original: Any) -> bool:
    return bool(own.table.get(id(original)))


def was_covered(original: Any) -> bool:
    return id(original) in _stand_ins


class Snapshot(dict[str, Any]):
    """A namespace as it is without stand-ins, safe to walk while other threads add globals."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        with lock:
            super().__init__(namespace)
            self.update(
                {name: covers[0].original for name, (_, covers) in _slots.get(id(namespace), {}).items()}
            )
        self.namespace = namespace


class Covering:
    """Takes the place of a module in code that patches it by assignment and then restores it."""

    def __init__(self, module: ModuleType) -> None:
        vars(self)["_module"] = module

    def __getattr__(self, name: str) -> Any:
        return as_seen_here(getattr(self._module, name))

    def __setattr__(self, name: str, value: Any) -> None:
        with lock:
            _, covers = _slots.get(id(vars(self._module)), {}).get(name, (None, []))
            mine = [cover for cover in covers if cover.table is own.table]
        if mine and value is (mine[-2].replacement if len(mine) > 1 else mine[-1].original):
            mine[-1].revert()
        else:
            Cover(vars(self._module), name, value).patch()


def _drop_covers_of_lost_threads() -> None:
    for slots in list(_slots.values()):
        for _, covers in list(slots.values()):
            for cover in list(covers):
                if cover.table is not own.table:
                    cover.revert()


threads.after_fork.append(_drop_covers_of_lost_threads)
