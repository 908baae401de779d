"""The only ways in which a patch changes torch. Each one records what it changes, and how to take it back.

The record comes first, since a signal handler can raise between the two. So an undo may find no change to take back.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

from torchfix_fx.editing import faults, modules, rewrite
from torchfix_fx.editing.changes import Change, Relocate, Rename, Surround, SurroundInDecorator, meaning_of
from torchfix_fx.editing.functions import (
    code_tree,
    functions_in,
    has_names,
    layers,
    module_namespaces,
    parameters_of,
)
from torchfix_fx.editing.hooks import EVERY_ARGUMENT, AroundHook, Hook
from torchfix_fx.errors import StandDown

F = TypeVar("F", bound=Callable[..., Any])

SET, WRAPPED, RECOMPILED, CLASS_CHANGED = "set", "wrapped", "recompiled", "class changed"
_ABSENT = object()


class Edit:
    """One change. `is_intact` tells whether another library has since put something on top of it."""

    def __init__(
        self, target: str, how: str, undo: Callable[[], object], is_intact: Callable[[], bool]
    ) -> None:
        self.target, self.how, self.undo, self.is_intact = target, how, undo, is_intact


class Edits:
    """The changes that one patch has made. `rank` is its place in the catalogue.

    A fault in a hook, a stand-in or a callback that is given here stays the patch's: see faults.py.
    `check` is shown each function before it is edited, and may raise StandDown.
    """

    def __init__(
        self, rank: int = 0, patch: str = "a patch", check: Callable[[FunctionType], None] = faults.nothing
    ) -> None:
        self.rank, self.patch, self.check = rank, patch, check
        self.made: list[Edit] = []
        # The objects of ours that torch now reaches. Watching counts overlaps there.
        self.placed: list[object] = []
        self.relocated_to: list[Any] = []

    def relies_on(self, value: object) -> None:
        if type(function := layers(value)[-1]) is FunctionType:
            self.check(function)

    def with_fallback(self, ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
        return faults.with_fallback(self.patch, ours, stock)

    def note(self, target: str, how: str, undo: Callable[[], object]) -> None:
        """Record a change that the patch has made by hand. One to our own objects has no target."""
        self.made.append(Edit(target, how, undo, lambda: True))

    def undo(self) -> None:
        while self.made:
            with faults.Contained(self.patch):
                self.made.pop().undo()

    def register(self, registry: list[Any], callback: Callable[..., object], first: bool = False) -> None:
        """Add to one of the package's own lists. If the callback fails, its answer is None."""
        item = self.with_fallback(callback, faults.nothing)
        self.note("", SET, lambda: registry.remove(item) if item in registry else None)
        registry.insert(0 if first else len(registry), item)

    def set(self, owner: object, name: str, value: object, how: str = SET) -> None:
        """Set an attribute of a module or a class."""
        old = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name, _ABSENT) is old:
                return
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

        self.made.append(Edit(_path(owner, name), how, undo, lambda: vars(owner).get(name) is value))
        self.placed.append(value)
        setattr(owner, name, value)

    def replace(
        self, owner: object, name: str, *, everywhere: bool = False, traced: bool = False
    ) -> Callable[[F], F]:
        """Decorator: put a function in place of another, which is called instead if the new one fails.

        `everywhere` follows `from owner import name`. One that Dynamo is to trace has to contain its own faults.
        """

        def decorate(function: F) -> F:
            old = getattr(owner, name)
            if getattr(old, "__globals__", None) is vars(faults):
                raise StandDown(f"two patches replace {_path(owner, name)}; they have to surround it")
            self.relies_on(old)
            new: Any = functools.update_wrapper(
                function if traced else self.with_fallback(function, old), old
            )
            kind = type(inspect.getattr_static(owner, name))
            self.set(owner, name, kind(new) if kind in (staticmethod, classmethod) else new, WRAPPED)
            if everywhere:
                self._rebind_imports(name, old, new)
            return new

        return decorate

    def surround(
        self, function: Any, *, part: str | None = None, names: Collection[str] = ()
    ) -> Callable[[Callable[..., AroundHook]], None]:
        """Decorator: run a generator around this function's body. hooks.py has the details.

        `part` narrows that to the `with` statements that use this name.
        Each of the (dotted) `names` means an attribute of what the hook yields, with "_" for ".", if it yields.
        """
        function = layers(function)[-1]
        self.check(function)

        def decorate(hook: Any) -> None:
            wanted, offered = parameters_of(hook), parameters_of(function)
            if wanted and not set(wanted.split(", ")) <= {*offered.split(", "), EVERY_ARGUMENT}:
                raise StandDown(f"{function.__qualname__} takes ({offered}), not ({wanted})")
            self._recompile(function, Surround(self.rank, Hook(hook, self.patch), part, names))

        return decorate

    def surround_in_decorator(
        self, decorator: Any, part: str, kind: type, hook: Callable[..., AroundHook]
    ) -> None:
        """Run a generator around `with part:`, where `part` is a `kind`, in the functions that a decorator makes."""
        self.check(decorator)
        change = SurroundInDecorator(self.rank, Hook(hook, self.patch), part)
        self.set(kind, change.ATTRIBUTE, change.hook)
        self._recompile(decorator, change)

    def redirect(self, function: Any, names: Mapping[str, object]) -> None:
        """Inside this one function, make each (dotted) name mean the given object.

        A function falls back on what the name means in the module, unless it comes from `with_fallback`.
        """
        attributes, holder = {name: name.replace(".", "_") for name in names}, SimpleNamespace()
        for name, value in names.items():
            is_function = isinstance(value, (FunctionType, MethodType, functools.partial))
            if is_function and faults.stand_in_of(value) is value:
                # A build without CUDA lacks some names that it uses.
                with contextlib.suppress(AttributeError):
                    value = self.with_fallback(value, meaning_of(name, layers(function)[-1].__globals__))
            setattr(holder, attributes[name], value)
        self.redirect_to(function, holder, attributes)

    def redirect_to(self, function: Any, holder: object, attributes: Mapping[str, str]) -> None:
        """Inside this one function, make each name mean an attribute of the holder, looked up at each use."""
        function = layers(function)[-1]
        self.check(function)
        # If it is a decorator, it has already made closures, which hold the code nested in it.
        nested = list(code_tree(rewrite.stock_code(function.__code__)))[1:]
        siblings = functions_in(sys.modules[function.__globals__["__name__"]]) if nested else []
        closures = [sibling for sibling in siblings if rewrite.stock_code(sibling.__code__) in nested]
        self.placed.append(holder)
        rename = Rename(self.rank, function.__globals__, holder, attributes)
        for each in (function, *closures):
            self._recompile(each, rename)
        if missing := attributes.keys() - rename.found:
            raise StandDown(f"{function.__qualname__} doesn't use {', '.join(missing)}")

    def redirect_in_module(self, module: ModuleType, holder: object, *names: str) -> None:
        """Inside all of a module's functions, make each name mean the holder's attribute of that name."""
        self._recompile_users(module, names, Rename(self.rank, vars(module), holder, {n: n for n in names}))

    def relocate(self, module: ModuleType, holder: Any, *names: str) -> None:
        """Keep some globals in `holder.values`, for the module's functions and for everyone else."""
        self._recompile_users(module, names, Relocate(self.rank, module.__name__, holder, names))
        self.relocated_to.append(holder)
        for name in names:
            undo = functools.partial(modules.stop_forwarding, module, name, holder.values)
            self.made.append(
                Edit(module.__name__, CLASS_CHANGED, undo, lambda: modules.has_our_class(module))
            )
            modules.forward(module, name, holder)

    def _recompile_users(self, module: ModuleType, names: Collection[str], change: Change) -> None:
        words = set(names)
        for function in functions_in(module):
            if has_names(function.__code__, words):
                if not words.isdisjoint(function.__code__.co_varnames):
                    raise StandDown(f"{function.__qualname__} has a local with the name of a global")
                self.check(function)
                self._recompile(function, change)

    def _recompile(self, function: FunctionType, change: Change) -> None:
        change.patch = self.patch
        target = f"{function.__globals__['__name__']}:{function.__qualname__}"
        undo = functools.partial(rewrite.remove, function, change)
        self.made.append(Edit(target, RECOMPILED, undo, lambda: rewrite.is_ours(function)))
        try:
            rewrite.add(function, change)
        except StandDown:
            # The patch may go on in another way.
            self.made.pop()
            raise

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


def _path(owner: Any, name: str) -> str:
    if isinstance(owner, type):
        return f"{owner.__module__}:{owner.__qualname__}.{name}"
    return f"{owner.__name__}:{name}"
