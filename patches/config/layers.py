"""A thread's own values of settings, up to torch 2.11, as layers on top of the value that all threads share."""

import threading

from torchfix_fx.isolation import blocks, threads
from torchfix_fx.isolation.blocks import Block


class Setting:
    """The key of one setting's value in a layer."""

    assigned_on_main = False


class Layer(Block):
    """The values of a config.patch block or, if it is not `is_block`, a worker's own assignment."""

    def __init__(
        self,
        values: dict[Setting, object],
        for_user: bool = False,
        is_block: bool = True,
        found: object = Setting,
    ) -> None:
        super().__init__(values, "new threads" if for_user else "nobody")
        self.is_block = is_block
        self.found = found  # The value that it hides, if writing that back is what ends it.
        # A user's block on the main thread often holds the whole program, whose threads may start in any way.
        self.older_threads = (
            frozenset(threading.enumerate()) if for_user and threads.on_main_thread() else None
        )

    def begin(self) -> None:
        super().begin()
        if self.older_threads is not None:
            _around_the_program.append(self)

    def end(self) -> None:
        super().end()
        if self.older_threads is not None and self in _around_the_program:
            _around_the_program.remove(self)

    def is_seen_here(self) -> bool:
        return super().is_seen_here() or self in _from_the_main_thread()


_around_the_program: list[Layer] = []


def _from_the_main_thread() -> list[Layer]:
    return [
        each for each in _around_the_program if threading.current_thread() not in (each.older_threads or ())
    ]


def top(setting: Setting) -> Layer | None:
    """The layer that this thread sees, if any."""
    layer = blocks.find(setting)
    if layer is None and _around_the_program:
        return next((each for each in reversed(_from_the_main_thread()) if setting in each.values), None)
    return layer


def value_of(setting: Setting, shared: object) -> object:
    layer = top(setting)
    return shared if layer is None else layer.values.get(setting, shared)


def in_force() -> dict[Setting, object]:
    """The values that this thread sees in place of the shared ones."""
    layers = [
        block.values.copy() for block in (*_from_the_main_thread(), *blocks.visible()) if type(block) is Layer
    ]
    return {key: value for values in layers for key, value in values.items() if type(key) is Setting}
