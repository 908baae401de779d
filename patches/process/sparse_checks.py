"""Keeps a check_sparse_tensor_invariants block in force when another thread's earlier block ends.

Symptom: a sparse tensor with an index out of range is accepted inside the block, and checks stay on after it.
Cause: each block saves and restores one C++ global.
Upstream: no report known.
Remove: when torch keeps the switch for these checks per thread.

When a block ends while a later one is still open, it doesn't turn the checks off. It hands the value that it had saved
to that later block, which restores it in the end.
"""

from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import forks
from torchfix_fx.native import mutex, thread_id


def apply(edits: Edits) -> None:
    checks = torch.sparse.check_sparse_tensor_invariants
    open_blocks = dict[int, tuple[Any, int]]()  # Each with its thread, by id, oldest first.
    edits.register(forks.after_fork, open_blocks.clear)

    @edits.surround(checks.__enter__)
    def begin(self: Any) -> AroundHook:
        with mutex:
            yield
            open_blocks[id(self)] = (self, thread_id())

    @edits.surround(checks.__exit__)
    def end(self: Any) -> AroundHook:
        with mutex:
            if id(self) in open_blocks:
                later = list(open_blocks.values())[list(open_blocks).index(id(self)) + 1 :]
                _, own_thread = open_blocks.pop(id(self))
                if self.is_enabled() and any(thread != own_thread for _, thread in later):
                    heir, _ = later[0]
                    heir.saved_state, self.saved_state = self.saved_state, self.is_enabled()
            yield


TARGETS = [
    Target("torch.sparse:check_sparse_tensor_invariants.__enter__", "self"),
    Target("torch.sparse:check_sparse_tensor_invariants.__exit__", "self, type, value, traceback"),
]
