"""On Python 3.11.0 to 3.11.7, parses a text again if another thread's parse has spoiled the first try.

Symptom: "SystemError: AST constructor recursion depth mismatch" from an ONNX export, TorchScript or Triton.
Cause: they read source with ast.parse, which keeps one depth counter for all threads, and a garbage collection
    can switch threads inside it.
Upstream: https://github.com/python/cpython/issues/106905, fixed in Python 3.11.8.
Remove: with support for Python 3.11.
"""

import ast
import sys
from typing import Any

from torchfix_fx.editing.collector import collector_paused
from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.hooks import Answer, Steps

HAS_FAULT = (3, 11) <= sys.version_info < (3, 11, 8)


def _parse_again(source: Any, filename: Any, mode: Any, type_comments: Any, feature_version: Any) -> Steps:
    try:
        yield
    except SystemError as error:
        if "recursion depth mismatch" not in str(error):
            raise
        with collector_paused():
            return Answer(
                ast.parse(
                    source, filename, mode, type_comments=type_comments, feature_version=feature_version
                )
            )
    return None


def apply(edits: Edits) -> None:
    if HAS_FAULT:
        edits.surround(ast.parse)(_parse_again)


TARGETS = [Target("ast:parse", "source, filename, mode, type_comments, feature_version.*")]
