"""Keeps blocks that save and restore a process-wide switch properly nested across threads.

When two such blocks cross, the second restores the value that the first had set, and it stays for good.

Guarantees: blocks are undone newest first, whatever order they end in.
Locks: the mutex, while the switch is set or restored.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torchfix_fx.editing import AroundHook, context
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.native import mutex

Switch = Callable[..., AbstractContextManager[Any]]


def nested(switch: Switch) -> Switch:
    to_undo = list[tuple[Block, AbstractContextManager[Any]]]()

    class Switched(Block):
        def end(self) -> None:
            super().end()
            with mutex:
                while to_undo and not to_undo[-1][0].values:
                    to_undo.pop()[1].__exit__(None, None, None)

    @context
    def ordered(*args: Any, **kwargs: Any) -> AroundHook:
        manager = switch(*args, **kwargs)
        with Switched({switch: True}, reach="nobody") as block:
            with mutex:
                manager.__enter__()
                to_undo.append((block, manager))
            yield

    return ordered
