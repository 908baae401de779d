"""The only ways in which a patch changes torch. Each one records how to take it back."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

from torchfix_fx.functions import code_tree, functions_in, has_names, layers, module_namespaces
from torchfix_fx.rewrite import Renames, recompile

F = TypeVar("F", bound=Callable[..., Any])

_ABSENT = object()
_holder_numbers = itertools.count()
# Each recompiled function's first code and its renames so far, so that two patches can share a function.
_recompiled: dict[FunctionType, tuple[CodeType, Renames]] = {}


class PassesForModule(type):
    """The metaclass for a module's class. Dynamo and cloudpickle look modules up by their exact type."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is ModuleType

    def __hash__(cls) -> int:
        return hash(ModuleType)


class Edits:
    """The changes that one patch has made."""

    def __init__(self) -> None:
        self._undos: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[..., object], *args: object) -> None:
        self._undos.append(functools.partial(action, *args))

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute."""
        old = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.on_undo(*((delattr, owner, name) if old is _ABSENT else (setattr, owner, name, old)))

    def append(self, items: list[Any], item: object) -> None:
        items.append(item)
        self.on_undo(items.remove, item)

    def replace(self, owner: object, name: str, *, everywhere: bool = False) -> Callable[[F], F]:
        """Decorator: put a function in place of another. `everywhere` follows `from owner import name`."""

        def decorate(function: F) -> F:
            old = getattr(owner, name)
            functools.update_wrapper(function, old)
            kind = type(inspect.getattr_static(owner, name))
            self.set(owner, name, kind(function) if kind in (staticmethod, classmethod) else function)
            if everywhere:
                _rebind_imports(name, old, function)
                self.on_undo(_rebind_imports, name, function, old)
            return function

        return decorate

    def redirect(self, function: Any, names: dict[str, object]) -> None:
        """Inside this one function of torch's, make each (dotted) name mean the given object."""
        attributes = {name: name.replace(".", "_") for name in names}
        holder = SimpleNamespace(**{attributes[name]: value for name, value in names.items()})
        function = layers(function)[-1]
        # If it is a decorator, it has already made closures, which hold the code nested in it.
        nested = list(code_tree(_first_code(function)))[1:]
        siblings = functions_in(sys.modules[function.__globals__["__name__"]]) if nested else []
        closures = [sibling for sibling in siblings if _first_code(sibling) in nested]
        if missing := names.keys() - self._rename([function, *closures], holder, attributes):
            raise LookupError(f"{function.__qualname__} doesn't use {', '.join(missing)}")

    def per_thread(self, module: ModuleType, **idle: Callable[[], object]) -> Any:
        """Give each thread its own value of some module globals, starting from `idle[name]()`.

        This thread keeps the present values. Returns the threading.local that holds them.
        """

        class Values(threading.local):
            def __init__(self) -> None:
                for name, make in idle.items():
                    setattr(self, name, make())

        values, namespace = Values(), vars(module)
        for name in idle:
            setattr(values, name, namespace[name])
        flags = [name for name in idle if type(namespace[name]) is bool]  # They may be raised just now.
        self.on_undo(lambda: namespace.update({name: getattr(values, name) for name in flags}))
        self.follow(module, values, *idle)

        # Other modules reach the globals as attributes.
        self.on_undo(setattr, module, "__class__", type(module))
        subclass: Any = PassesForModule(
            "module", (type(module),), {name: _forward(values, name) for name in idle}
        )
        module.__class__ = subclass
        return values

    def follow(self, module: ModuleType, holder: object, *names: str) -> None:
        """Make all of a module's functions use `holder.name` in place of each named global."""
        words = set(names)
        users = [function for function in functions_in(module) if has_names(function.__code__, words)]
        self._rename(users, holder, {name: name for name in names})

    def _rename(
        self, functions: list[FunctionType], holder: object, names: dict[str, str]
    ) -> Collection[str]:
        """Recompile the functions to use `holder.<names[name]>`. Returns the names that they had."""
        holder_name = f"_torchfix_fx_{next(_holder_numbers)}"
        added = {name: (holder_name, attribute) for name, attribute in names.items()}
        lease, renamed = None, list[str]()
        for function in functions:
            before = _recompiled.get(function)
            first, renames = before or (function.__code__, {})
            renames = {**renames, **added}
            code, found = recompile(first, function.__globals__, renames)
            renamed += found
            if found.isdisjoint(names):
                continue
            lease = lease or _Lease(function.__globals__, holder_name, holder)
            for inner in code_tree(code):
                weakref.finalize(inner, id, lease).atexit = False
            self.on_undo(_restore_code, function, function.__code__, before)
            _recompiled[function] = (first, renames)
            function.__code__ = code
        if lease is not None:
            self.on_undo(id, lease)  # A later patch's code may use the holder after ours is replaced.
        return renamed


class _Lease:
    """Keeps a holder among a module's globals until no code needs it: a call may outlast the undo."""

    def __init__(self, namespace: dict[str, Any], name: str, holder: object) -> None:
        namespace[name] = holder
        weakref.finalize(self, namespace.pop, name, None).atexit = False


def _first_code(function: FunctionType) -> CodeType:
    return _recompiled[function][0] if function in _recompiled else function.__code__


def _restore_code(function: FunctionType, code: CodeType, before: tuple[CodeType, Renames] | None) -> None:
    function.__code__ = code
    if before is None:
        del _recompiled[function]
    else:
        _recompiled[function] = before


def _forward(values: object, name: str) -> property:
    return property(lambda _: getattr(values, name), lambda _, value: setattr(values, name, value))


def _rebind_imports(name: str, old: object, new: object) -> None:
    for _, namespace in module_namespaces():
        if namespace.get(name) is old:
            namespace[name] = new
