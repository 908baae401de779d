"""Turns torch's temporary, process-wide monkey patches into ones that only their own thread sees.

While any thread covers a slot such as `math.sqrt` or `nn.Module.__call__`, the slot holds a stand-in.
It gives that thread its replacement, and all others the original. The last one out puts the original back.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from torchfix_fx import threads

Table = dict[int, list["Cover"]]  # id(original) -> one thread's covers of it, newest last
_ABSENT = object()


class _Own(threading.local):
    def __init__(self) -> None:
        self.table: Table = {}


own = _Own()
lock = threads.new_lock()
# Both are for good: Dynamo's guards, and user code, may hold on to a stand-in.
originals: dict[int, Any] = {}  # id(stand-in) -> original
_stand_ins: dict[int, Callable[..., Any]] = {}  # id(original) -> stand-in
# id(namespace) -> name -> what was there, and who covers it now.
_slots: dict[int, dict[str, tuple[object, list[Cover]]]] = {}
# The tables of FX tracers at work, for the threads that their traced code hands proxies to.
lenders: dict[int, tuple[Any, Table]] = {}


def original_of(value: Any) -> Any:
    return value.original if type(value) is _Method else originals.get(id(value), value)


def as_seen_here(value: Any) -> Any:
    """What a stand-in means to this thread."""
    original = original_of(value)
    covers = own.table.get(id(original)) if original is not value else None
    return covers[-1].replacement if covers else original


def method_as_seen_here(value: Any) -> Any:
    return as_seen_here(value) if type(value) is _Method else value


def is_covered_here(original: Any) -> bool:
    return bool(own.table.get(id(original)))


def was_covered(original: Any) -> bool:
    return id(original) in _stand_ins


def uncovered(namespace: dict[str, Any]) -> dict[str, Any]:
    """The originals of a namespace's covered slots."""
    with lock:
        return {name: covers[0].original for name, (_, covers) in _slots.get(id(namespace), {}).items()}


def stand_in_for(original: Any) -> Callable[..., Any]:
    if (known := _stand_ins.get(id(original))) is not None:
        return known
    key = id(original)

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        covers = own.table.get(key) or (lenders and _lent_table(args, kwargs).get(key))
        return (covers[-1].replacement if covers else original)(*args, **kwargs)

    # The marks by which FX and TorchScript know to look behind a wrapper.
    vars(stand_in).update(_fx_already_patched=True, __prepare_scriptable__=lambda: original)
    with lock:
        known = _stand_ins.setdefault(key, stand_in)
        originals[id(known)] = original
    return known


class Cover:
    """One thread's replacement for a module global or a method. FX's patcher can use it as a record."""

    __slots__ = ("name", "original", "owner", "replacement", "table")

    def __init__(self, owner: dict[str, Any] | type, name: str, replacement: Any) -> None:
        self.owner, self.name, self.replacement = owner, name, replacement
        self.original: Any = None
        self.table: Table | None = None

    def patch(self) -> None:
        owner, name = self.owner, self.name
        with lock:
            if self.table is not None:
                return
            slots = _slots.setdefault(id(owner), {})
            if name in slots:
                original = slots[name][1][0].original
            elif isinstance(owner, dict):
                original = original_of(owner[name] if name in owner else getattr(builtins, name))
                slots[name] = (owner.get(name, _ABSENT), [])
                owner[name] = stand_in_for(original)
            else:
                original = original_of(inspect.getattr_static(owner, name))
                slots[name] = (vars(owner).get(name, _ABSENT), [])
                setattr(owner, name, _Method(original))
            self.original, self.table = original, own.table
            slots[name][1].append(self)
            self.table.setdefault(id(original), []).append(self)

    def revert(self) -> None:
        owner, name = self.owner, self.name
        with lock:
            if self.table is None:
                return
            self.table[id(self.original)].remove(self)
            self.table = None
            slots = _slots[id(owner)]
            before, covers = slots[name]
            covers.remove(self)
            if covers:
                return
            del slots[name]
            if not slots:
                del _slots[id(owner)]
            if before is _ABSENT:
                owner.pop(name, None) if isinstance(owner, dict) else delattr(owner, name)
            elif isinstance(owner, dict):
                owner[name] = before
            else:
                setattr(owner, name, before)

    __enter__ = patch

    def __exit__(self, *error: object) -> None:
        self.revert()


class Covering:
    """Takes the place of a module in code that patches it by assignment and then restores it."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        vars(self)["_namespace"] = namespace

    def __getattr__(self, name: str) -> Any:
        return as_seen_here(self._namespace[name])

    def __setattr__(self, name: str, value: Any) -> None:
        with lock:
            _, covers = _slots.get(id(self._namespace), {}).get(name, (None, []))
            mine = [cover for cover in covers if cover.table is own.table]
        if mine and value is (mine[-2].replacement if len(mine) > 1 else mine[-1].original):
            mine[-1].revert()
        else:
            Cover(self._namespace, name, value).patch()


class _Method:
    """The stand-in for a method. Other threads get the original itself, whose identity Dynamo tests."""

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
    return any(module in (getattr(tracer, "submodule_paths", ()) or ()) for tracer, _ in list(lenders.values()))


def _lent_table(args: object, kwargs: object) -> Table:
    """A call with a tracer's proxies is part of that trace, whichever thread makes it."""
    proxy = sys.modules["torch.fx._symbolic_trace"]._find_proxy(args, kwargs)
    return {} if proxy is None else lenders.get(id(proxy.tracer), (None, {}))[1]


def _drop_covers_of_lost_threads() -> None:
    for slots in list(_slots.values()):
        for _, covers in list(slots.values()):
            for cover in list(covers):
                if cover.table is not own.table:
                    cover.revert()


threads.after_fork.append(_drop_covers_of_lost_threads)
