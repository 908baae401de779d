"""Makes torch.compiler.is_compiling() and is_exporting() per thread.

Symptom: eager code takes its compile-time branches, and torch.compile returns functions uncompiled,
    while another thread exports or compiles.
Cause: both functions read globals.
Upstream: fixed in torch 2.16.
Remove: with support for torch 2.15.
"""

import sys

from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

MODULE = "torch.compiler"
FLAGS = ("_is_compiling_flag", "_is_exporting_flag", "_is_non_strict_tracing_flag")


def apply(edits: Edits) -> None:
    compiler = sys.modules[MODULE]
    edits.per_thread(compiler, **{flag: bool for flag in FLAGS if hasattr(compiler, flag)})


PATCH = Patch(
    "compiling-flags",
    [
        Target(f"{MODULE}:_is_compiling_flag"),
        Target(f"{MODULE}:_is_exporting_flag", since="2.7"),
        Target(f"{MODULE}:is_compiling", ""),
        Target(f"{MODULE}:is_exporting", "", since="2.7"),
    ],
    apply,
    until="2.16",
    requires=("fx-tracing-flag",),  # On 2.13 the shared flag is what hides a compile's FX flag.
)
