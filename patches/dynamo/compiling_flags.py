"""Makes torch.compiler.is_compiling() and is_exporting() per thread.

Symptom: eager code takes its compile-time branches, and torch.compile returns functions uncompiled,
    while another thread exports or compiles.
Cause: both functions read globals.
Upstream: fixed in torch 2.16.
Remove: with support for torch 2.15.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.isolation import flags

MODULE = "torch.compiler"
FLAGS = ("_is_compiling_flag", "_is_exporting_flag", "_is_non_strict_tracing_flag")


def apply(edits: Edits) -> None:
    compiler = sys.modules[MODULE]
    flags.per_thread(edits, compiler, *(flag for flag in FLAGS if hasattr(compiler, flag)))


TARGETS = [
    Target(f"{MODULE}:_is_compiling_flag"),
    Target(f"{MODULE}:_is_exporting_flag", since="2.7"),
    Target(f"{MODULE}:is_compiling", ""),
    Target(f"{MODULE}:is_exporting", "", since="2.7"),
]
