"""Remembers a call's arguments as they were, since the call goes on to change them: it may append to a cache.

Lists, dicts and plain objects are remembered, as far down as they go. Tensors, modules and all else are only
referred to. Whatever is still the same when the compile begins is used as it is, and the rest is rebuilt as a copy.
"""

from collections import OrderedDict, defaultdict, deque
from operator import is_
from types import SimpleNamespace
from typing import Any

import torch

from torchfix_fx.patches.dynamo import outlines

MOST_ITEMS = 20_000  # The request pays for the walk, and an argument may lead to a whole application.
_DICTS = (dict, OrderedDict, defaultdict)
_COLLECTIONS = (list, tuple, set, deque)


def _is_plain_object(kind: type) -> bool:
    """Whether all of its state is in its __dict__, so that a copy needs none of its code."""
    has_more = hasattr(kind, "__del__") or any(vars(base).get("__slots__") for base in kind.__mro__)
    is_plain = (
        kind.__new__ in (object.__new__, SimpleNamespace.__new__)
        and kind.__dictoffset__ != 0
        and not has_more
    )
    return is_plain and not issubclass(kind, torch.nn.Module)


def _contents(value: Any) -> list[Any] | None:
    """A dict's keys and values take turns. None: it is not looked into."""
    kind = type(value)
    if kind in _COLLECTIONS:
        return list(value)
    if kind in _DICTS:
        return [each for pair in list(value.items()) for each in pair]
    return _contents(object.__getattribute__(value, "__dict__")) if _is_plain_object(kind) else None


class Snapshot:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = dict(arguments)
        self.tensors: list[tuple[torch.Tensor, object]] = []
        # These four go by the id of an original.
        self.originals: dict[int, Any] = {}
        self.contents: dict[int, list[Any]] = {}
        self.holders = defaultdict[int, list[int]](list)
        self.copies: dict[int, Any] = {}
        todo, items = deque(arguments.values()), 0
        while todo and items < MOST_ITEMS:
            value = todo.popleft()
            if issubclass(type(value), torch.Tensor):
                self.tensors.append((value, outlines.of_a_tensor(value)))
            elif id(value) not in self.originals and (contents := _contents(value)) is not None:
                self.originals[id(value)], self.contents[id(value)] = value, contents
                items += len(contents)
                for each in contents[:MOST_ITEMS]:
                    if type(each) not in outlines.BY_VALUE:
                        self.holders[id(each)].append(id(value))
                        todo.append(each)

    def tensors_are_as_they_were(self) -> bool:
        """In shape and type. No guard tests their values."""
        return all(outlines.of_a_tensor(tensor) == before for tensor, before in self.tensors)

    def restore(self) -> dict[str, Any]:
        outdated = self._outdated()
        return {name: self._as_it_was(value, outdated) for name, value in self.arguments.items()}

    def _outdated(self) -> set[int]:
        """What has changed, and all that holds it."""
        todo, found = [key for key in self.originals if self._has_changed(key)], set[int]()
        while todo:
            if (key := todo.pop()) not in found:
                found.add(key)
                todo += self.holders[key]
        return found

    def _has_changed(self, key: int) -> bool:
        before, now = self.contents[key], _contents(self.originals[key])
        return now is None or len(now) != len(before) or not all(map(is_, now, before))

    def _as_it_was(self, value: Any, outdated: set[int]) -> Any:
        key, kind = id(value), type(value)
        if key not in outdated:
            return value
        if key in self.copies:
            return self.copies[key]
        contents = (self._as_it_was(each, outdated) for each in self.contents[key])
        if kind is tuple:
            return self.copies.setdefault(key, tuple(contents))
        # It is noted while it is still empty, since its contents may lead back to it.
        if kind in (*_DICTS, *_COLLECTIONS):
            copy = self.copies[key] = value.copy()
            copy.clear()
        else:
            copy = self.copies[key] = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        if kind in _COLLECTIONS:
            (copy.update if kind is set else copy.extend)(contents)
        else:
            mapping = copy if kind in _DICTS else object.__getattribute__(copy, "__dict__")
            mapping.update(zip(contents, contents, strict=True))
        return copy
