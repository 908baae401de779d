"""Makes torchrec's own "a trace is running" flag per thread.

Symptom: torchrec's modules take their tracing branches in eager code while another thread traces, and for good once
    two traces have crossed.
Cause: its Tracer sets one global, and puts back the value that it found.
Upstream: no report known.
Remove: when the flag is per thread upstream.
"""

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation.thread_values import false, per_thread

MODULE = "torchrec.fx.tracer"
ONLY_LINES_WITH = {"Tracer.trace": ("_is_fx_tracing_flag",)}


def apply(edits: Edits) -> None:
    per_thread(edits, TARGETS)


TARGETS = [
    Target(f"{MODULE}:_is_fx_tracing_flag", idle=false),
    Target(f"{MODULE}:is_fx_tracing", ""),
    Target(f"{MODULE}:Tracer.trace"),
]
