"""Shows what runs in place of each recompiled function, since tracebacks and `inspect` show only torch's text."""

from __future__ import annotations

import ast
import difflib
import functools
import inspect
from collections.abc import Collection
from types import FunctionType
from typing import Any

from torchfix_fx.editing import faults, hooks, rewrite
from torchfix_fx.editing.changes import Change
from torchfix_fx.editing.source import Source
from torchfix_fx.engine import lifecycle


def of(patches: Collection[str]) -> list[dict[str, Any]]:
    """One entry for each function that these patches have recompiled. It has other patches' changes too."""
    with lifecycle.lock:
        found = [
            _entry(function, source, changes)
            for function, source, changes in rewrite.everything()
            if any(change.patch in patches for change in changes)
        ]
    # A decorator's closures all have the same code.
    return list({(each["target"], each["line"]): each for each in found}.values())


def _entry(function: FunctionType, source: Source, changes: list[Change]) -> dict[str, Any]:
    _, definition = source.parse()
    before = ast.unparse(definition).splitlines()
    placed = rewrite.edit(definition, source, changes)
    after = ast.unparse(_Placeholders(placed).visit(definition)).splitlines()
    file, line = source.code.co_filename, source.code.co_firstlineno
    return {
        "target": f"{function.__globals__['__name__']}:{getattr(source.code, 'co_qualname', function.__qualname__)}",
        "file": file,
        "line": line,
        "patches": list(dict.fromkeys(change.patch for change in placed.values())),
        "diff": "\n".join(difflib.unified_diff(before, after, f"{file}:{line}", "what runs", lineterm="")),
        "hooks": [
            {"name": f"{placeholder}.{attribute}", "patch": change.patch, **_place_of(part)}
            for placeholder, change in placed.items()
            for attribute, part in change.parts().items()
        ],
    }


class _Placeholders(ast.NodeTransformer):
    """In the tree they are strings, and in the running code they are objects."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Name(node.value) if type(node.value) is str and node.value in self.names else node


def _place_of(part: Any) -> dict[str, object]:
    part = faults.stand_in_of(part)
    part = part.func if isinstance(part, functools.partial) else part
    if getattr(part, "__globals__", None) is vars(hooks):  # What `context` has made of a patch's generator.
        part = getattr(part, "__wrapped__", part)
    if hasattr(part, "__code__"):
        code = part.__code__
        return {"object": code.co_name, "file": code.co_filename, "line": code.co_firstlineno}
    kind = part if isinstance(part, type) else type(part)
    return {"object": kind.__name__, "file": inspect.getfile(kind), "line": inspect.getsourcelines(kind)[1]}
