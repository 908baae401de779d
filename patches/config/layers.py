"""A thread's own values of settings, as layers on top of the value that all threads share."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchfix_fx.hook import ThreadLocal
from torchfix_fx.isolation import threads

_NOTHING = object()


class Layer:
    __slots__ = ("found", "is_block", "older_threads", "setting", "stack", "value")

    def __init__(self, setting: Setting, value: object, found: object, is_block: bool) -> None:
        self.setting, self.value, self.is_block = setting, value, is_block
        self.found = found  # The value that it hides, if writing that back is what ends it.
        self.older_threads: frozenset[threading.Thread] | None = None
        self.stack = _own.stacks.setdefault(setting, [])
        self.stack.append(self)

    def close(self) -> None:
        if self in self.stack:
            self.stack.remove(self)
        if self.older_threads is not None:
            self.setting.handed_down = tuple(each for each in self.setting.handed_down if each is not self)
            _handing_down.discard(self)


class _Own(ThreadLocal):
    def __init__(self) -> None:
        self.stacks: dict[Setting, list[Layer]] = {}


_own = _Own()
_handing_down: set[Layer] = set()


class Setting:
    def __init__(self) -> None:
        self.assigned_on_main = False
        # The blocks that the user has open on the main thread. Threads started inside them see them.
        self.handed_down: tuple[Layer, ...] = ()

    def top(self) -> Layer | None:
        """The layer that this thread sees, if any."""
        if stack := _own.stacks.get(self):
            return stack[-1]
        for layer in reversed(self.handed_down):
            if layer.older_threads is not None and threading.current_thread() not in layer.older_threads:
                return layer
        return None

    def open(
        self, value: object, found: object = _NOTHING, is_block: bool = True, for_user: bool = False
    ) -> Layer:
        layer = Layer(self, value, found, is_block)
        if for_user and threads.on_main_thread():
            layer.older_threads = frozenset(threading.enumerate())
            self.handed_down += (layer,)
            _handing_down.add(layer)
        return layer


def any_in_force() -> bool:
    """Whether this thread may see a value that isn't the shared one."""
    return bool(_handing_down) or any(_own.stacks.values())


def own_values() -> dict[Setting, object]:
    return {setting: stack[-1].value for setting, stack in _own.stacks.items() if stack}


@contextmanager
def borrowed(values: dict[Setting, object]) -> Iterator[None]:
    """Work with another thread's values."""
    layers = [setting.open(value) for setting, value in values.items()]
    try:
        yield
    finally:
        for layer in layers:
            layer.close()
