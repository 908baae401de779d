"""Lets threads ask cpp_extension.load or load_inline for the same new extension at the same time.

Symptom: "cannot open shared object file".
Cause: a load records the extension as built before it takes the build folder's lock. A second load finds that
    record, skips the build, and opens a library that doesn't exist yet.
Upstream: no report known.
Remove: when torch records an extension as built only under the build folder's lock.

With this patch, overlapping loads all treat the extension as not yet built, until one of them has ended. The one that
gets the folder's lock builds it, and torch makes the others wait.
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
