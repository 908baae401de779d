"""Runs a hook around a method that each subclass of a library's class may define for itself.

Guarantees: it reaches the subclasses that are defined later, and those that have no source, which `surround` can't.
Locks: none. Two threads that define classes at once can wrap a shared mixin twice, so hooks have to be reentrant.
Not handled: a method that is assigned to a class after its definition, and doesn't call the one that it replaces.
    A generator or a coroutine, whose call returns before its body runs.
"""

import functools
import weakref
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

from torchfix_fx.editing import AroundHook, Contained, Edits, Hook
from torchfix_fx.editing.edits import WRAPPED
from torchfix_fx.isolation.frames import SUSPENDS


def around_methods(
    edits: Edits, base: type, names: Collection[str], hook: Callable[[Any, dict[str, Any]], AroundHook]
) -> None:
    """The hook gets the instance and the call's keyword arguments."""
    seen, hooks = weakref.WeakSet[type](), [Hook(hook, edits.patch)]
    inherited = vars(base).get("__init_subclass__")

    def put(owner: type, name: str, wrapper: object) -> None:
        stock = vars(owner).get(name)

        def undo() -> None:
            # Under somebody else's wrapper, ours stays and does nothing.
            hooks.clear()
            if vars(owner).get(name) is wrapper:
                delattr(owner, name) if stock is None else setattr(owner, name, stock)

        setattr(owner, name, wrapper)
        edits.note(f"{owner.__module__}:{owner.__qualname__}.{name}", WRAPPED, undo)

    def wrap(method: FunctionType) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
            for each in hooks if isinstance(self, base) else ():
                with each.run([self, kwargs]):
                    return method(self, *args, **kwargs)
            return method(self, *args, **kwargs)

        # Programs use `__wrapped__` to get past the method's own decorator, such as no_grad.
        call.__wrapped__ = getattr(method, "__wrapped__", method)
        return call

    def follow(kind: type) -> None:
        for owner in kind.__mro__:
            if owner not in seen:
                seen.add(owner)
                for name in names:
                    method = vars(owner).get(name)
                    if type(method) is FunctionType and not method.__code__.co_flags & SUSPENDS:
                        put(owner, name, wrap(method))
        subclasses: list[type] = kind.__subclasses__()
        for subclass in subclasses:
            follow(subclass)

    def on_new_subclass(kind: Any, /, **options: Any) -> None:
        stock: Any = inherited.__get__(None, kind) if inherited else super(base, kind).__init_subclass__  # type: ignore[arg-type]
        stock(**options)
        with Contained(edits.patch):
            if hooks:
                follow(kind)

    put(base, "__init_subclass__", classmethod(on_new_subclass))
    follow(base)
