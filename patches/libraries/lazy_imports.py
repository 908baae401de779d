"""The patches for libraries whose packages put a lazy module in their own place as they are imported."""

import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target

DESCRIPTION = """Lets a thread import from {library} while another makes the first import.

Symptom: "cannot import name ... from '{library}'", or an `import {library}` whose module lacks its classes for good.
Cause: each package ends by putting a lazy module in its place in sys.modules. An import statement that has waited
    for it goes on with the module that it found before the wait.
Upstream: no report known.
Remove: when the packages stay the modules that Python made for them.
"""
EFFECTS = [
    "Gives the module that a lazy package replaces a `__getattr__` and a `__dir__` that lead to the lazy one."
]


def _forward_replaced_module(self: Any, name: str, module_spec: object) -> AroundHook:
    yield
    replaced = sys.modules.get(name)
    # The package is still running, so every other importer is still waiting.
    if type(replaced) is type(sys) and module_spec is not None and replaced.__spec__ is module_spec:
        vars(replaced).setdefault("__getattr__", partial(getattr, self))
        vars(replaced).setdefault("__dir__", partial(dir, self))


def row(name: str) -> SimpleNamespace:
    library = name.removesuffix("-imports")
    module = f"{library}.utils.import_utils"

    def apply(edits: Edits) -> None:
        edits.surround(sys.modules[module]._LazyModule.__init__)(_forward_replaced_module)

    return SimpleNamespace(
        __doc__=DESCRIPTION.format(library=library),
        TARGETS=[Target(f"{module}:_LazyModule.__init__")],
        EFFECTS=EFFECTS,
        ONLY_LINES_WITH={"_LazyModule.__init__": ("module_spec",)},
        apply=apply,
    )
