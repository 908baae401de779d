"""Small programs that fail on some stock torch, or must keep working on it.

They are the one source for the tests, `torchfix-fx check` and the support table.
"""

from torchfix_fx.check.harness import SCENARIOS
from torchfix_fx.check.scenarios import (
    background,
    block_ends,
    capture,
    compiling,
    config,
    export_resets,
    fairness,
    gpu,
    harmless,
    helpers,
    imports,
    invisible_edits,
    limits,
    loading,
    no_gil,
    outsiders,
    replayed_streams,
    serving,
    shared_state,
    streams,
    tracing,
    unseen,
    waiting,
)

__all__ = [
    "SCENARIOS",
    "background",
    "block_ends",
    "capture",
    "compiling",
    "config",
    "export_resets",
    "fairness",
    "gpu",
    "harmless",
    "helpers",
    "imports",
    "invisible_edits",
    "limits",
    "loading",
    "no_gil",
    "outsiders",
    "replayed_streams",
    "serving",
    "shared_state",
    "streams",
    "tracing",
    "unseen",
    "waiting",
]
