"""An outline of a value holds what Dynamo's guards can test about that value, and is cheap to take and to compare.

A number is outlined by its value, a tensor by its shape and type, a container by its keys or its length, and any other
object by its identity and the names of its attributes. What an object holds is read, and outlined, on its own.
"""

import sys
from collections import deque
from types import BuiltinMethodType, MappingProxyType, MethodType, MethodWrapperType, ModuleType
from typing import NamedTuple

import torch

from torchfix_fx.isolation.dispatchers import resolve

BY_VALUE = (type(None), bool, int, str, bytes, range, torch.device)
_BY_TEXT = (float, complex, slice)  # nan is not equal to itself, and 0.0 is equal to -0.0.
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_SEQUENCES = (tuple, list, deque, set, frozenset, *_VIEWS)
_NESTING = 3


class Same:
    """It is equal only to another for the very same object. It keeps that alive, so its id can't serve twice."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class WithKeys(NamedTuple):
    """The outline of a dict, or of an object with the names of its attributes."""

    holder: object
    keys: object


class Number(NamedTuple):
    kind: type
    value: object


def outline(value: object) -> object:
    value = resolve(value)  # Another thread's trace may have put a dispatcher in a function's place.
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind in (int, float):
        return Number(kind, value if kind is int else repr(value))
    if kind in (*BY_VALUE, *_BY_TEXT) or issubclass(kind, _SEQUENCES):
        return _of_a_constant(value, _NESTING)
    if issubclass(kind, torch.Tensor):
        return of_a_tensor(value)
    if issubclass(kind, (dict, MappingProxyType)):
        return WithKeys(kind, _keys(value))
    if kind is MethodType:  # Each read of a method makes a new object.
        return kind, Same(resolve(value.__func__))
    if kind in (BuiltinMethodType, MethodWrapperType):
        return kind, value.__qualname__
    if numpy and issubclass(kind, (numpy.ndarray, numpy.generic)):
        return kind, value.dtype, value.shape
    if issubclass(kind, (type, ModuleType)) or not kind.__dictoffset__:
        return Same(value)
    return WithKeys((kind, Same(value)), _keys(object.__getattribute__(value, "__dict__")))


def of_a_tensor(tensor: torch.Tensor) -> object:
    if tensor.__class__ in (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer):
        return type(tensor)
    with torch._C.DisableTorchFunction():
        is_plain = tensor.layout is torch.strided and not tensor.is_nested
        geometry = (tensor.shape, tensor.stride()) if is_plain else tensor.layout
        return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, geometry


def _of_a_constant(value: object, depth: int) -> object:
    """One guard may cover a whole tuple of numbers."""
    kind = type(resolve(value))
    if kind in BY_VALUE:
        return kind, value
    if kind in _BY_TEXT:
        return kind, repr(value)
    base = next((each for each in _SEQUENCES if issubclass(kind, each)), None)
    if base is None or not depth:
        return kind
    return kind, [_of_a_constant(each, depth - 1) for each in list(base.__iter__(value))]  # type: ignore[attr-defined]


def _keys(mapping: object) -> object:
    keys = list(dict.keys(mapping) if isinstance(mapping, dict) else mapping)  # type: ignore[call-overload]
    if any(type(key) is str and key == "__builtins__" for key in keys):
        return None  # A module's globals, to which the compile itself adds.
    return [(type(key), key) if type(key) in BY_VALUE else Same(key) for key in keys]
