"""Lets threads take turns at translating an exported program to ONNX.

Symptom: nodes of one export land in another's graph, or an export fails in onnxscript.
Cause: the translation installs its recorder as onnxscript's evaluator, for the whole process.
Upstream: no report known.
Remove: when the evaluator is per thread.

The step is pure Python and runs none of the model's code. Tracing the models still overlaps.
"""

import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation import lock_order
from torchfix_fx.isolation.locks import Lock

MODULE = "torch.onnx._internal.exporter._core"


def apply(edits: Edits) -> None:
    translate = sys.modules[MODULE]._exported_program_to_onnx_program
    edits.surround(translate)(Lock(lock_order.ONNX).around())


TARGETS = [Target(f"{MODULE}:_exported_program_to_onnx_program", "exported_program.*")]
