"""Lets threads ask cpp_extension.load or load_inline for the same new extension at the same time.

Symptom: "cannot open shared object file".
Cause: a load records the extension as built before it takes the build folder's lock, and another believes that.
Upstream: no report known.
Remove: when torch records it under that lock.

Until one of them has ended, overlapping loads all take the extension for new. Whichever gets torch's lock builds it.
"""

import sys
from types import SimpleNamespace

from torchfix_fx.editing import AroundHook, Edits, Target

MODULE = "torch.utils.cpp_extension"


def apply(edits: Edits) -> None:
    extensions = sys.modules[MODULE]
    built_versions = dict[str, int | None]()  # Of the extensions that are being loaded, by name.

    @edits.surround(extensions._jit_compile, names=["JIT_EXTENSION_VERSIONER.get_version"])
    def trust_only_finished_loads(name: str) -> AroundHook:
        try:
            built = built_versions.setdefault(name, extensions.JIT_EXTENSION_VERSIONER.get_version(name))
            yield SimpleNamespace(JIT_EXTENSION_VERSIONER_get_version=lambda _: built)
        finally:
            built_versions.pop(name, None)


TARGETS = [
    Target(f"{MODULE}:_jit_compile", "name, sources, .*"),
    Target(f"{MODULE}:JIT_EXTENSION_VERSIONER.get_version"),
]
