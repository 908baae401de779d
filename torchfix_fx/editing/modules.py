"""Forwards a module's attributes to another object, by giving the module a class with properties."""

import sys
from types import ModuleType
from typing import Any

_our_classes: dict[str, type] = {}
# From Python 3.14, hot code reads a module's dict directly, past any property, unless its class has its own lookup.
# This pair finds what a module's lookup finds, and runs no Python.
_OWN_LOOKUP = {"__getattribute__": object.__getattribute__, "__getattr__": ModuleType.__getattribute__}


class PassesForModule(type):
    """The metaclass for a module's class. Dynamo and cloudpickle look modules up by their exact type."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is ModuleType

    def __hash__(cls) -> int:
        return hash(ModuleType)


def _has_own_lookup(kind: type) -> bool:
    return hasattr(kind, "__getattr__") or kind.__getattribute__ is not ModuleType.__getattribute__


def forward(module: ModuleType, name: str, holder: Any) -> None:
    """The module's dict gets each write too, as it does on stock torch, for code that reads it there."""

    def write(_: object, value: object) -> None:
        setattr(holder.values, name, value)
        vars(module)[name] = value

    def delete(_: object) -> None:
        delattr(holder.values, name)

    if module.__name__ not in _our_classes:
        members = _OWN_LOOKUP if sys.version_info >= (3, 14) and not _has_own_lookup(type(module)) else {}
        _our_classes[module.__name__] = PassesForModule("module", (type(module),), members)
        module.__class__ = _our_classes[module.__name__]
    setattr(
        _our_classes[module.__name__], name, property(lambda _: getattr(holder.values, name), write, delete)
    )


def stop_forwarding(module: ModuleType, name: str, values: object) -> None:
    if not is_forwarded(module.__name__, name):
        return
    kind = _our_classes[module.__name__]
    vars(module)[name] = getattr(values, name, None)  # The last write may have been another thread's.
    delattr(kind, name)
    if not any(type(each) is property for each in vars(kind).values()):
        module.__class__ = _our_classes.pop(module.__name__).__bases__[0]


def has_our_class(module: ModuleType) -> bool:
    return type(module) is _our_classes.get(module.__name__)


def is_forwarded(module_name: str, name: str) -> bool:
    return module_name in _our_classes and type(vars(_our_classes[module_name]).get(name)) is property
