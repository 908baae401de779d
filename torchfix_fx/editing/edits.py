"""The only ways in which a patch changes torch. Each one records what it changed, and how to take it back."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType, NoneType
from typing import Any, TypeVar

from torchfix_fx.editing import modules, rewrite
from torchfix_fx.editing.functions import (
    code_tree,
    functions_in,
    has_names,
    layers,
    module_namespaces,
    parameters_of,
)
from torchfix_fx.editing.hooks import Hook, Steps
from torchfix_fx.errors import StandDown
from torchfix_fx.hook import ThreadLocal

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

SET, WRAPPED, RECOMPILED, CLASS_CHANGED = "set", "wrapped", "recompiled", "class changed"
_ABSENT = object()


class Edit:
    """One change. `is_intact` tells whether another library has since put something on top of it."""

    def __init__(
        self, target: str, how: str, undo: Callable[[], object], is_intact: Callable[[], bool]
    ) -> None:
        self.target, self.how, self.undo, self.is_intact = target, how, undo, is_intact


class Edits:
    """The changes that one patch has made. `rank` is its place in the catalogue."""

    def __init__(self, rank: int = 0, only_watches: bool = False) -> None:
        self.rank, self.only_watches = rank, only_watches
        self.made: list[Edit] = []

    def note(self, target: str, how: str, undo: Callable[[], object]) -> None:
        """Record a change that the patch has made by hand. One to our own objects has no target."""
        self.made.append(Edit(target, how, undo, lambda: True))

    def undo(self) -> None:
        while self.made:
            self.made.pop().undo()

    def register(self, registry: list[T], item: T) -> None:
        """Add to one of the package's own lists."""
        registry.append(item)
        self.note("", SET, functools.partial(registry.remove, item))

    def set(self, owner: object, name: str, value: object, how: str = SET) -> None:
        """Set an attribute of a module or a class."""
        old = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def undo() -> None:
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

        self.made.append(Edit(_path(owner, name), how, undo, lambda: vars(owner).get(name) is value))

    def replace(self, owner: object, name: str, *, everywhere: bool = False) -> Callable[[F], F]:
        """Decorator: put a function in place of another. `everywhere` follows `from owner import name`."""

        def decorate(function: F) -> F:
            old = getattr(owner, name)
            if getattr(old, "__globals__", {}).get("__name__", "").startswith("torchfix_fx.patches."):
                raise StandDown(f"two patches replace {_path(owner, name)}; they have to surround it")
            functools.update_wrapper(function, old)
            kind = type(inspect.getattr_static(owner, name))
            self.set(
                owner, name, kind(function) if kind in (staticmethod, classmethod) else function, WRAPPED
            )
            if everywhere:
                self._rebind_imports(name, old, function)
            return function

        return decorate

    def surround(self, function: Any) -> Callable[[Callable[..., Steps]], None]:
        """Decorator: run a generator around this function's body. hooks.py has the details."""
        function = layers(function)[-1]

        def decorate(hook: Any) -> None:
            wanted, offered = parameters_of(hook), parameters_of(function)
            if wanted and not set(wanted.split(", ")) <= set(offered.split(", ")):
                raise StandDown(f"{function.__qualname__} takes ({offered}), not ({wanted})")
            self._recompile(function, rewrite.Surround(self.rank, Hook(hook, self.only_watches)))

        return decorate

    def redirect(self, function: Any, names: Mapping[str, object]) -> None:
        """Inside this one function, make each (dotted) name mean the given object."""
        attributes = {name: name.replace(".", "_") for name in names}
        holder = _Holder({attributes[name]: value for name, value in names.items()})
        self.redirect_to(function, holder, attributes)

    def redirect_to(self, function: Any, holder: object, attributes: Mapping[str, str]) -> None:
        """Inside this one function, make each name mean an attribute of the holder, looked up at each use."""
        function = layers(function)[-1]
        # If it is a decorator, it has already made closures, which hold the code nested in it.
        nested = list(code_tree(rewrite.stock_code(function.__code__)))[1:]
        siblings = functions_in(sys.modules[function.__globals__["__name__"]]) if nested else []
        closures = [sibling for sibling in siblings if rewrite.stock_code(sibling.__code__) in nested]
        rename = rewrite.Rename(self.rank, holder, attributes)
        for each in (function, *closures):
            self._recompile(each, rename)
        if missing := attributes.keys() - rename.found:
            raise StandDown(f"{function.__qualname__} doesn't use {', '.join(missing)}")

    def per_thread(self, module: ModuleType, **idle: Callable[[], object]) -> Any:
        """Give each thread its own value of some globals, starting from `idle[name]()`. Returns their holder."""

        class Values(ThreadLocal):
            def __init__(self) -> None:
                for name, make in idle.items():
                    setattr(self, name, make())

        values = Values()
        for name in idle:
            # This thread keeps the containers, which others have imported. A flag may be another thread's.
            if type(getattr(values, name)) not in (NoneType, bool, FunctionType):
                setattr(values, name, vars(module)[name])
        self.move(module, values, *idle)
        return values

    def move(self, module: ModuleType, holder: object, *names: str) -> None:
        """Make some globals attributes of the holder, for the module's functions and for everyone else."""
        self.follow(module, holder, *names)
        for name in names:
            modules.forward(module, name, holder)
            undo = functools.partial(modules.stop_forwarding, module, name)
            self.made.append(
                Edit(module.__name__, CLASS_CHANGED, undo, lambda: modules.has_our_class(module))
            )

    def follow(self, module: ModuleType, holder: object, *names: str) -> None:
        """Make all of a module's functions use `holder.name` in place of each named global."""
        rename, words = rewrite.Rename(self.rank, holder, {name: name for name in names}), set(names)
        for function in functions_in(module):
            if has_names(function.__code__, words):
                if not words.isdisjoint(function.__code__.co_varnames):
                    raise StandDown(f"{function.__qualname__} has a local with the name of a global")
                self._recompile(function, rename)

    def _recompile(self, function: FunctionType, change: rewrite.Change) -> None:
        rewrite.add(function, change)
        target = f"{function.__globals__['__name__']}:{function.__qualname__}"
        undo = functools.partial(rewrite.remove, function, change)
        self.made.append(Edit(target, RECOMPILED, undo, lambda: rewrite.is_ours(function)))

    def _rebind_imports(self, name: str, old: object, new: object) -> None:
        def rebind(before: object, after: object) -> list[str]:
            importers = [
                (module, scope) for module, scope in module_namespaces() if scope.get(name) is before
            ]
            for _, scope in importers:
                scope[name] = after
            return [module for module, _ in importers]

        undo = functools.partial(rebind, new, old)  # It also reaches the modules that import it later.
        self.note("", WRAPPED, undo)
        for module in rebind(old, new):
            self.note(f"{module}:{name}", WRAPPED, undo)


class _Holder:
    """Like SimpleNamespace, but hashable, as a constant in code has to be."""

    def __init__(self, attributes: dict[str, object]) -> None:
        vars(self).update(attributes)


def _path(owner: Any, name: str) -> str:
    if isinstance(owner, type):
        return f"{owner.__module__}:{owner.__qualname__}.{name}"
    return f"{owner.__name__}:{name}"
