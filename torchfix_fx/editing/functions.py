"""Finds the functions and code objects behind a module or a decorated function."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_CACHED = type(functools.cache(len))
_globals_of = vars(ModuleType)["__dict__"].__get__


def layers(value: Any) -> list[Any]:
    """A function's decorators from the outside in, then the function itself."""
    found: list[Any] = []
    while value is not None and len(found) < 100:  # A wrapper may claim to wrap itself.
        if type(value) in (staticmethod, classmethod, MethodType):
            value = value.__func__
        elif type(value) is _CACHED:
            value = value.__wrapped__
        else:
            found.append(value)
            value = vars(value).get("__wrapped__") if type(value) is FunctionType else None
    return found or [None]


def functions_in(module: ModuleType) -> list[FunctionType]:
    """The functions and methods that use this module's globals."""
    namespace = vars(module)
    found: dict[FunctionType, None] = {}
    classes, todo = set(), list(namespace.values())
    while todo:
        value = todo.pop()
        kind = type(value)  # isinstance() would wake lazy and deprecated objects.
        if kind is FunctionType and not hasattr(value, "__wrapped__"):
            if value.__globals__ is namespace:
                found[value] = None
        elif kind in (FunctionType, staticmethod, classmethod, _CACHED):
            for layer in layers(value):
                if type(layer) is FunctionType and layer.__globals__ is namespace:
                    found[layer] = None
        elif kind is property:
            todo += [value.fget, value.fset]
        elif issubclass(kind, type) and value.__module__ == module.__name__ and id(value) not in classes:
            classes.add(id(value))
            todo += vars(value).values()
    return list(found)


def module_namespaces() -> list[tuple[str, dict[str, Any]]]:
    """The name and globals of every imported module, without waking the lazy ones as vars() would."""
    modules = list(sys.modules.items())
    return [(name, _globals_of(module)) for name, module in modules if issubclass(type(module), ModuleType)]


def code_tree(code: CodeType) -> Iterator[CodeType]:
    """A code object and all those nested in it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from code_tree(constant)


def mentions(function: Any, *names: str) -> bool:
    """Whether a function's code has the last part of any of these (dotted) names."""
    return has_names(layers(function)[-1].__code__, {name.rpartition(".")[2] for name in names})


def has_names(code: CodeType, words: set[str]) -> bool:
    if not words.isdisjoint(code.co_names):
        return True
    return any(has_names(constant, words) for constant in code.co_consts if type(constant) is CodeType)


def parameters_of(function: FunctionType) -> str:
    """The parameter names, as in "self, root, args, kwargs"."""
    code = function.__code__
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return ", ".join(code.co_varnames[:count])
