"""Recompiles a function from its own source file, with some names pointing somewhere else.

Python can't intercept a `global` statement, and rebinding a function misses everyone who imported it
by name. New code inside the same function object reaches every reader and writer, and keeps the file
name and line numbers that tracebacks, TorchScript and Dynamo's rules go by.
"""

from __future__ import annotations
import __future__

import ast
import linecache
from collections.abc import Mapping
from types import CodeType
from typing import Any

from torchfix_fx.functions import code_tree

# A dotted name as torch's source has it -> the global, and its attribute, to use in its place.
Renames = Mapping[str, tuple[str, str]]


def recompile(code: CodeType, namespace: dict[str, Any], renames: Renames) -> tuple[CodeType, set[str]]:
    """Return the new code, and the names that were found in it."""
    lines = linecache.getlines(code.co_filename, namespace)
    definition = _definition(code, lines)
    renamer = _Renamer(renames, lines, definition)
    definition.body = [renamer.visit(statement) for statement in definition.body]
    if not renamer.found:
        return code, set()

    # An enclosing function supplies the closure's variables. It is compiled, never run.
    scope = f"global {code.co_name}" if code.co_name not in code.co_freevars else "pass"
    module: Any = ast.parse(f"def enclosing({', '.join(code.co_freevars)}): {scope}")
    module.body[0].body.append(definition)
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(module, code.co_filename, "exec", flags=flags, dont_inherit=True)
    place = (code.co_name, code.co_firstlineno)
    new = next(
        (inner for inner in code_tree(compiled) if (inner.co_name, inner.co_firstlineno) == place), None
    )

    touched = {part for old, to in renames.items() for part in (*old.split("."), *to)}
    if new is None or _outline(new, touched) != _outline(code, touched):
        raise LookupError(f"{code.co_name} in {code.co_filename} differs from the code that is running")
    if hasattr(code, "co_qualname"):
        new = new.replace(co_qualname=code.co_qualname)
    return new, renamer.found


def _definition(code: CodeType, lines: list[str]) -> ast.FunctionDef:
    """Parse one function. Parsing its whole file would slow `import torch` down."""
    first = code.co_firstlineno - 1
    last = max(line or 0 for inner in code_tree(code) for _, _, line in inner.co_lines())
    if last > len(lines):
        raise LookupError(f"the source of {code.co_name} in {code.co_filename} can't be read")
    margin = " " * (len(lines[first]) - len(lines[first].lstrip()))
    while last < len(lines) and (lines[last].isspace() or lines[last].startswith(margin + " ")):
        last += 1
    padding = "if 1:" * bool(margin) + "\n" * first
    node: Any = ast.parse(padding + "".join(lines[first:last])).body[0]
    node = node.body[0] if margin else node
    if not isinstance(node, ast.FunctionDef):
        raise LookupError(f"{code.co_name} is not at line {first + 1} of {code.co_filename}")
    return node


def _outline(code: CodeType, ignored: set[str]) -> list[object]:
    return [
        (inner.co_name, inner.co_varnames, inner.co_freevars, set(inner.co_names) - ignored)
        for inner in code_tree(code)
    ]


class _Renamer(ast.NodeTransformer):
    def __init__(self, renames: Renames, lines: list[str], definition: ast.FunctionDef) -> None:
        words = [name.rpartition(".")[2] for name in renames]
        numbered = enumerate(lines[definition.lineno - 1 : definition.end_lineno], definition.lineno)
        self.likely_lines = {number for number, line in numbered for word in words if word in line}
        self.renames, self.found = renames, set[str]()

    def visit(self, node: Any) -> Any:
        if hasattr(node, "lineno") and self.likely_lines.isdisjoint(range(node.lineno, node.end_lineno + 1)):
            return node
        name = _dotted(node)
        if name not in self.renames:
            return self.generic_visit(node)
        self.found.add(name)
        holder, attribute = self.renames[name]
        owner = ast.copy_location(ast.Name(holder, ast.Load()), node)
        return ast.copy_location(ast.Attribute(owner, attribute, node.ctx), node)


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"
