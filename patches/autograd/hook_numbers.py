"""Gives each hook a number of its own when Python has no GIL.

Symptom: a hook that was registered on a module or a tensor never runs, or is removed along with another.
Cause: hooks are stored under numbers from one counter, which is read and increased with no lock.
Upstream: no report known.
Remove: when torch takes its hooks' numbers from an atomic counter.
"""

import sys

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.native import mutex

MODULE = "torch.utils.hooks"


def _one_at_a_time() -> AroundHook:
    with mutex:
        yield


def apply(edits: Edits) -> None:
    handle = sys.modules[MODULE].RemovableHandle
    edits.surround(handle.__init__)(_one_at_a_time)
    edits.surround(handle.__setstate__)(_one_at_a_time)


TARGETS = [
    Target(f"{MODULE}:RemovableHandle.__init__", "self, hooks_dict, extra_dict"),
    Target(f"{MODULE}:RemovableHandle.__setstate__", "self, state"),
]
