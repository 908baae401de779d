"""Keeps save-and-restore blocks on process-wide C++ switches properly nested across threads.

When two such blocks cross, the second restores the value that the first had set, and it stays for good.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torchfix_fx import threads
from torchfix_fx.edits import Edits

Switch = Callable[..., AbstractContextManager[Any]]


def nested(edits: Edits, switch: Switch) -> Switch:
    """A version of `switch` whose blocks are undone newest first, whatever order they end in."""
    lock = threads.new_lock()
    entered: list[AbstractContextManager[Any]] = []
    open_blocks: dict[int, int] = {}  # id(block) -> its thread

    def unwind() -> None:
        while entered and id(entered[-1]) not in open_blocks:
            entered.pop().__exit__(None, None, None)

    def close_blocks_of_lost_threads() -> None:
        for block, thread in list(open_blocks.items()):
            if thread != threading.get_ident():
                del open_blocks[block]
        unwind()

    @contextmanager
    def ordered(*args: Any, **kwargs: Any) -> Iterator[None]:
        with lock:
            block = switch(*args, **kwargs)
            block.__enter__()
            entered.append(block)
            open_blocks[id(block)] = threading.get_ident()
        try:
            yield
        finally:
            with lock:
                open_blocks.pop(id(block), None)
                unwind()

    edits.append(threads.after_fork, close_blocks_of_lost_threads)
    return ordered
