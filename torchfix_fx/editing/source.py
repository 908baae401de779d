"""Reads a running function's definition back from its file, and compiles it again."""

from __future__ import annotations
import __future__

import ast
import linecache
import re
from collections.abc import Iterable
from types import CodeType, ModuleType
from typing import Any

from torchfix_fx.editing.collector import collector_paused
from torchfix_fx.editing.functions import code_tree
from torchfix_fx.errors import StandDown

_BLOCK = re.compile(r"( *)(?:(class|def) (\w+)[(:\[]|(?:if|elif|else|try|except|with|for|while)\b.*[:(]$)")


class Source:
    """One function's text, proven to be what the running code was compiled from."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.code = code
        self.lines = linecache.getlines(code.co_filename, namespace)
        try:
            self.text = self._definition()
            self.text += self._imports(namespace)
            proven = self._is_proven()
        except SyntaxError:
            proven = False
        if not proven:
            raise StandDown(f"{code.co_name} in {code.co_filename} differs from the code that is running")

    def parse(self) -> tuple[ast.Module, ast.FunctionDef]:
        """A module that holds only this function, and the function's node in it."""
        module = parse(self.text)
        node: Any = module.body[0]
        while node.lineno < self.code.co_firstlineno:
            node = node.body[0]
        if not isinstance(node, ast.FunctionDef):
            raise StandDown(f"{self.code.co_name} in {self.code.co_filename} is not a plain function")
        return module, node

    def lines_with(self, names: Iterable[str], definition: ast.FunctionDef) -> set[int]:
        """The lines that may use one of these (dotted) names. Walking only those is several times quicker."""
        words = [name.rpartition(".")[2] for name in names]
        numbered = enumerate(self.lines[definition.lineno - 1 : definition.end_lineno], definition.lineno)
        return {number for number, line in numbered for word in words if word in line}

    def compile(self, module: str | ast.Module) -> CodeType | None:
        flags = self.code.co_flags & __future__.annotations.compiler_flag
        compiled = compile(module, self.code.co_filename, "exec", flags=flags, dont_inherit=True)
        place = (self.code.co_name, self.code.co_firstlineno)
        return next(
            (code for code in code_tree(compiled) if (code.co_name, code.co_firstlineno) == place), None
        )

    def _is_proven(self) -> bool:
        alone, running = self.compile(self.text), _without_positions(self.code)
        if alone is None or set(alone.co_names) != set(running.co_names):
            return False
        if _without_positions(alone) == running:
            return True
        # The imports were guessed wrong. The whole file settles it, but is too slow to try first.
        in_its_file = self.compile("".join(self.lines))
        return in_its_file is not None and _without_positions(in_its_file) == running

    def _imports(self, namespace: dict[str, Any]) -> str:
        """Python compiles `name.method()` differently if the file imports that name."""

        def is_imported(name: str) -> bool:
            if issubclass(type(namespace[name]), ModuleType):
                return True
            file, starts = "".join(self.lines), (f"{name} ", f"{name}:", f"class {name}", f"def {name}(")
            return not any(f"\n{start}" in file for start in starts)

        names = {name for inner in code_tree(self.code) for name in (*inner.co_names, *inner.co_varnames)}
        dotted = (name for name in names & namespace.keys() if f"{name}." in self.text)
        return "".join(f"\nimport {name}" for name in dotted if is_imported(name))

    def _definition(self) -> str:
        """The function at its own line numbers, inside empty versions of the blocks that enclose it."""
        code, lines = self.code, self.lines
        first = code.co_firstlineno - 1
        last = max(line or 0 for inner in code_tree(code) for _, _, line in inner.co_lines())
        if last > len(lines):
            raise StandDown(f"the source of {code.co_name} in {code.co_filename} can't be read")
        margin = len(lines[first]) - len(lines[first].lstrip())
        while last < len(lines) and (lines[last].isspace() or lines[last].startswith(" " * (margin + 1))):
            last += 1
        headers = self._headers(first, margin)
        return "".join([*headers, "\n" * (first - len(headers)), *lines[first:last]])

    def _headers(self, line_index: int, margin: int) -> list[str]:
        closure = ", ".join(name for name in self.code.co_freevars if name != "__class__")
        headers: list[str] = []
        while margin and line_index:
            line_index -= 1
            line = self.lines[line_index]
            if not line.startswith(" " * margin) and (block := _BLOCK.match(line)):
                indent, keyword, name = block.groups()
                header = {"class": f"class {name}", "def": f"def {name}({closure})"}.get(keyword, "if 1")
                headers.insert(0, f"{indent}{header}:\n")
                margin = len(indent)
        return headers


def parse(text: str) -> ast.Module:
    with collector_paused():
        return ast.parse(text)


def _without_positions(code: CodeType) -> CodeType:
    """Positions differ between Python's bug-fix releases, and a .pyc may be from another."""
    constants = tuple(_without_positions(each) if type(each) is CodeType else each for each in code.co_consts)
    return code.replace(co_consts=constants, co_linetable=b"")
