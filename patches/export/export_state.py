"""Lets threads export at the same time.

Symptom: an AssertionError about _EXPORT_MODULE_HIERARCHY; mkldnn or cudnn left off for good.
Cause: export keeps its progress in globals, and overlapping exports restore each other's switches.
Upstream: no report known.
Remove: when export keeps that state per call.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.isolation import switches

MODULE = "torch.export._trace"
FAKE_TENSORS = "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT"


def apply(edits: Edits) -> None:
    trace, proxy_tensor = sys.modules[MODULE], sys.modules["torch.fx.experimental.proxy_tensor"]
    edits.per_thread(trace, _EXPORT_FLAGS=lambda: None, _EXPORT_MODULE_HIERARCHY=lambda: None)
    if hasattr(proxy_tensor, FAKE_TENSORS):
        edits.per_thread(proxy_tensor, **{FAKE_TENSORS: dict})
    for name in ("_ignore_backend_decomps", "_temp_disable_texpr_fuser"):
        edits.replace(trace, name, everywhere=True)(switches.nested(edits, getattr(trace, name)))


TARGETS = [
    Target(f"{MODULE}:_EXPORT_MODULE_HIERARCHY"),
    Target(f"{MODULE}:_log_export_wrapper", "fn"),
    Target(f"{MODULE}:_ignore_backend_decomps", ""),
    Target(f"{MODULE}:_temp_disable_texpr_fuser", ""),
    Target("torch.fx.experimental.proxy_tensor:make_fx"),
]
