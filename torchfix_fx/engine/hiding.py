"""Our code runs inside compiled regions, where Dynamo would take it for the user's and try to compile it."""

from __future__ import annotations

import sys

from torchfix_fx import hook
from torchfix_fx.editing import rewrite
from torchfix_fx.editing.functions import code_tree, functions_in

DYNAMO = "torch._dynamo"
# These are meant to be compiled.
VISIBLE = ("torchfix_fx.flex", "torchfix_fx.check")
_hidden_modules: set[str] = set()


def hide_from_dynamo() -> None:
    if not hook.is_imported(DYNAMO):
        return
    skip_code = sys.modules[DYNAMO].eval_frame.skip_code
    if not rewrite.observers:
        rewrite.observers.append(skip_code)
        for code in rewrite.new_codes():
            skip_code(code)
    for name in sys.modules.copy().keys() - _hidden_modules:
        if name.startswith("torchfix_fx.") and not name.startswith(VISIBLE) and hook.is_imported(name):
            _hidden_modules.add(name)
            for function in functions_in(sys.modules[name]):
                for code in code_tree(function.__code__):
                    skip_code(code)
