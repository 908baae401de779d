"""On Python 3.11.0 to 3.11.7, parses a text again if another thread's parse has spoiled the first try.

Symptom: "SystemError: AST constructor recursion depth mismatch" from an ONNX export, TorchScript or Triton.
Cause: they read source with ast.parse, which keeps one depth counter for all threads, and a garbage collection
    can switch threads inside it.
Upstream: https://github.com/python/cpython/issues/106905, fixed in Python 3.11.8.
Remove: with support for Python 3.11.
"""

import ast
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Failed, Return, Target, for_the_program
from torchfix_fx.editing.collector import collector_paused


def _parse_again(
    source: Any, filename: Any, mode: Any, type_comments: Any, feature_version: Any
) -> AroundHook:
    try:
        yield
    except Failed as failure:
        # Only its wording marks this error, but the Pythons that have it won't change.
        if type(failure.error) is not SystemError or "recursion depth mismatch" not in str(failure.error):
            raise
        options = {"type_comments": type_comments, "feature_version": feature_version}
        with collector_paused():
            return Return(for_the_program(ast.parse, source, filename, mode, **options))
    return None


def apply(edits: Edits) -> None:
    edits.surround(ast.parse)(_parse_again)


TARGETS = [Target("ast:parse", "source, filename, mode, type_comments, feature_version.*")]
