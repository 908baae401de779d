"""Lets threads export at the same time.

Symptom: an AssertionError about _EXPORT_MODULE_HIERARCHY; mkldnn or cudnn left off for good.
Cause: export keeps its progress in globals, and overlapping exports restore each other's switches.
Upstream: no report known.
Remove: when export keeps its progress per call, and no longer sets process-wide switches.
"""

import sys

from torchfix_fx.editing import Edits, Target, context_with_fallback
from torchfix_fx.isolation import switches
from torchfix_fx.isolation.thread_values import empty, none, per_thread

MODULE = "torch.export._trace"


def apply(edits: Edits) -> None:
    trace = sys.modules[MODULE]
    per_thread(edits, TARGETS)
    for name in ("_ignore_backend_decomps", "_temp_disable_texpr_fuser"):
        stock = getattr(trace, name)
        edits.replace(trace, name, everywhere=True)(
            context_with_fallback(edits.patch, switches.nested(stock), stock)
        )


TARGETS = [
    Target(f"{MODULE}:_EXPORT_FLAGS", idle=none),
    Target(f"{MODULE}:_EXPORT_MODULE_HIERARCHY", idle=none),
    Target(
        "torch.fx.experimental.proxy_tensor:_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", since="2.9", idle=empty
    ),
    Target(f"{MODULE}:_log_export_wrapper", "fn"),
    Target(f"{MODULE}:_ignore_backend_decomps", ""),
    Target(f"{MODULE}:_temp_disable_texpr_fuser", ""),
]
