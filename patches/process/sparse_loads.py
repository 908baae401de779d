"""Has each torch.load validate its own sparse tensors, and no others.

Symptom: a file with an index out of range loads with no error, while another thread's good file is refused.
Cause: the tensors that are yet to be validated wait in one list, which the first load to end checks and empties.
Upstream: fixed in torch 2.15.
Remove: with support for torch 2.14.
"""

import sys
from collections.abc import Iterator

from torchfix_fx.editing import Edits, Target
from torchfix_fx.native import ThreadLocal

NAME, UTILS, UNPICKLER = "_sparse_tensors_to_validate", "torch._utils", "torch._weights_only_unpickler"


class _OwnList(ThreadLocal):
    """It takes the list's place. `per_thread` would have to recompile the unpickler during `import torch`."""

    def __init__(self) -> None:
        self.tensors = list[object]()
        self.append, self.clear = self.tensors.append, self.tensors.clear

    def __iter__(self) -> Iterator[object]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def apply(edits: Edits) -> None:
    own_list = _OwnList()
    for module in (sys.modules[UTILS], sys.modules[UNPICKLER]):
        if hasattr(module, NAME):
            edits.set(module, NAME, own_list)


TARGETS = [
    Target(f"{UTILS}:{NAME}"),
    Target(f"{UTILS}:_validate_loaded_sparse_tensors"),
    Target(f"{UTILS}:_rebuild_sparse_tensor", "layout, data"),
    Target(f"{UNPICKLER}:Unpickler"),
]
