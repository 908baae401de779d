"""Gives each thread its own record of compile metrics.

Symptom: "Metric(s) ... have already been set in the current context" when a first backward overlaps
    another compile.
Cause: one MetricsContext serves the whole process, and backward compiles run outside the compile lock.
Upstream: fixed in torch 2.11.
Remove: with support for torch 2.10.
"""

import sys
from functools import partial

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits

MODULE = "torch._dynamo.utils"


def apply(edits: Edits) -> None:
    utils = sys.modules[MODULE]
    names = [name for name in ("_METRICS_CONTEXT", "_RUNTIME_METRICS_CONTEXT") if hasattr(utils, name)]
    record = utils.record_compilation_metrics
    edits.per_thread(
        utils, **{name: partial(getattr(utils, name).__class__, on_exit=record) for name in names}
    )


TARGETS = [Target(f"{MODULE}:_METRICS_CONTEXT"), Target(f"{MODULE}:get_metrics_context", "")]
