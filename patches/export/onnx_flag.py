"""Makes torch.onnx.is_in_onnx_export() per thread, for the exporter that is built on torch.export.

Symptom: a model silently exports another graph, or takes its export path in eager code.
Cause: every export sets one global, and the first to end clears it.
Upstream: no report known.
Remove: when it is per thread upstream.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits

MODULE = "torch.onnx._internal.exporter._flags"


def apply(edits: Edits) -> None:
    edits.per_thread(sys.modules[MODULE], _is_onnx_exporting=bool)


TARGETS = [Target(f"{MODULE}:_is_onnx_exporting"), Target(f"{MODULE}:set_onnx_exporting_flag", "func")]
