"""Keeps save-and-restore blocks on process-wide switches properly nested across threads.

When two such blocks cross, the second restores the value that the first had set, and it stays for good.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torchfix_fx.editing.edits import Edits
from torchfix_fx.hook import thread_id
from torchfix_fx.isolation import forks

Switch = Callable[..., AbstractContextManager[Any]]


class _Block:
    def __init__(self, manager: AbstractContextManager[Any]) -> None:
        self.manager, self.thread, self.ended = manager, thread_id(), False


def nested(edits: Edits, switch: Switch) -> Switch:
    """A version of `switch` whose blocks are undone newest first, whatever order they end in."""
    lock, blocks = forks.new_lock(), list[_Block]()

    def unwind() -> None:
        with lock:
            while blocks and blocks[-1].ended:
                blocks.pop().manager.__exit__(None, None, None)

    def end_blocks_of_lost_threads() -> None:
        for block in blocks:
            block.ended |= block.thread != thread_id()
        unwind()

    @contextmanager
    def ordered(*args: Any, **kwargs: Any) -> Iterator[None]:
        block = _Block(switch(*args, **kwargs))
        try:
            with lock:
                unwind()  # What an interrupt left undone.
                block.manager.__enter__()
                blocks.append(block)
            yield
        finally:
            block.ended = True
            unwind()

    edits.register(forks.after_fork, end_blocks_of_lost_threads)
    return ordered
