"""Reduces a function to a short digest of what it does, which is the same on every Python.

Comments, layout, docstrings and annotations don't count.
"""

import ast
import hashlib
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType
from typing import Any

from torchfix_fx.editing import rewrite
from torchfix_fx.editing.source import Source

_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")
_IGNORED_FIELDS = ("ctx", "is_lazy", "kind", "type_comment", "type_params")


def name_of(function: FunctionType) -> str:
    return f"{function.__globals__['__name__']}:{function.__qualname__}"


def is_from(package: str, function: FunctionType) -> bool:
    return str(function.__globals__["__name__"]).partition(".")[0] == package


def essence_of(function: FunctionType, only_lines_with: Mapping[str, Collection[str]]) -> ast.FunctionDef:
    """Its definition without what doesn't count. If it is listed, only the statements with those names count."""
    _, definition = Source(rewrite.stock_code(function.__code__), function.__globals__).parse()
    _WithoutNotes().visit(definition)
    if (names := only_lines_with.get(function.__qualname__)) is not None:
        _keep_users(definition, set(names))
        definition.decorator_list, definition.args = [], ast.arguments([], [], None, [], [], None, [])
    return definition


def digest(definition: ast.AST) -> str:
    return hashlib.sha256(" ".join(_words(definition)).encode()).hexdigest()[:12]


class _WithoutNotes(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node


def _keep_users(node: Any, names: set[str]) -> bool:
    """Prune the statements inside this one. Returns whether it, or any that is left, uses one of the names."""
    for field in _BODIES:
        if hasattr(node, field):
            setattr(node, field, [each for each in getattr(node, field) if _keep_users(each, names)])
    return any(getattr(each, "id", getattr(each, "attr", None)) in names for each in ast.walk(node))


def _words(node: object) -> Iterator[str]:
    """ast.dump differs between Pythons, as do the empty fields of a node, and the empty parts of an f-string."""
    if not isinstance(node, ast.AST):
        yield ascii(node)
        return
    yield f"{type(node).__name__}("
    for field, value in sorted(ast.iter_fields(node)):
        parts = value if isinstance(value, list) else [] if value is None else [value]
        if isinstance(node, ast.JoinedStr):
            parts = [each for each in parts if getattr(each, "value", None) != ""]
        if parts and field not in _IGNORED_FIELDS:
            yield field
            for each in parts:
                yield from _words(each)
    yield ")"
