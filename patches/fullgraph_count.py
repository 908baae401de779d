"""Stops a fullgraph call from failing because another thread reset the count of compiled frames.

Symptom: "torch.compile with fullgraph=True found no compiled frames" from a warm function.
Cause: one C counter serves all threads, and each call resets it twice.
Upstream: fixed in torch 2.15.
Remove: with support for torch 2.14.

Python can't count frames per thread at no cost, so a count of zero is checked when it is about to raise.
"""

import sys
from typing import Any

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

MODULE = "torch._dynamo.eval_frame"


def apply(edits: Edits) -> None:
    eval_frame = sys.modules[MODULE]

    def really_ran_nothing(function: Any) -> bool:
        code = getattr(function, "__code__", None)
        if eval_frame.get_skip_reasons() or not threads.others_exist():
            return True
        forwards_to_module = getattr(code, "co_name", "_call_impl").endswith("_call_impl")
        return not forwards_to_module and not eval_frame._debug_get_cache_entry_list(code)

    class Stance:
        """The call's last test before it raises is whether the stance is the default one."""

        @property
        def stance(self) -> str:
            return eval_frame._stance.stance if really_ran_nothing(sys._getframe(1).f_locals["fn"]) else "racing"

    edits.redirect(eval_frame._TorchDynamoContext.__call__, {"_stance": Stance()})


PATCH = Patch(
    "fullgraph-count",
    [
        Target(f"{MODULE}:_TorchDynamoContext.__call__", "self, fn"),
        Target(f"{MODULE}:set_fullgraph_compiled_frame_count"),
        Target(f"{MODULE}:get_skip_reasons", ""),
        Target(f"{MODULE}:_debug_get_cache_entry_list"),
    ],
    apply,
    since="2.13",
    until="2.15",
)
