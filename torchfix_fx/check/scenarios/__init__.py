"""Small programs that fail on some stock torch, or must keep working on it.

They are the one source for the tests, `torchfix-fx check` and the support table.
"""

from torchfix_fx.check.harness import SCENARIOS
from torchfix_fx.check.scenarios import (
    capture,
    compiling,
    config,
    gpu,
    harmless,
    imports,
    limits,
    loading,
    no_gil,
    serving,
    shared_state,
    tracing,
    unseen,
)

__all__ = [
    "SCENARIOS",
    "capture",
    "compiling",
    "config",
    "gpu",
    "harmless",
    "imports",
    "limits",
    "loading",
    "no_gil",
    "serving",
    "shared_state",
    "tracing",
    "unseen",
]
