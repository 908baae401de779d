"""Recompiles a function from its own source, with names pointing elsewhere or a hook around its body.

Python can't intercept a `global` statement, and rebinding a function misses everyone who imported it by
name. New code inside the same function object reaches every caller, adds no frame, and keeps the file name
and line numbers that tracebacks, warnings and TorchScript go by. The new code holds our objects as constants.
"""

from __future__ import annotations

import ast
import weakref
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any

from torchfix_fx.editing.functions import code_tree, parameters_of
from torchfix_fx.editing.hooks import Hook
from torchfix_fx.editing.source import Source, parse
from torchfix_fx.errors import StandDown

# Both by the id of a new code object, for as long as it lives.
_new_codes: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_stock_codes: dict[int, CodeType] = {}
_rewritten: dict[FunctionType, _Rewritten] = {}
# Called with each new code object.
observers: list[Callable[[CodeType], object]] = []


class Change:
    """One patch's change to a function. Changes nest by rank, the lowest outermost."""

    def __init__(self, rank: int, constant: object) -> None:
        self.rank, self.constant = rank, constant

    def edit(self, definition: ast.FunctionDef, placeholder: str, lines: list[str]) -> None:
        raise NotImplementedError


class Rename(Change):
    """Makes (dotted) names mean attributes of a holder."""

    def __init__(self, rank: int, holder: object, attributes: Mapping[str, str]) -> None:
        super().__init__(rank, holder)
        self.attributes, self.found = attributes, set[str]()

    def edit(self, definition: ast.FunctionDef, placeholder: str, lines: list[str]) -> None:
        words = [name.rpartition(".")[2] for name in self.attributes]
        numbered = enumerate(lines[definition.lineno - 1 : definition.end_lineno], definition.lineno)
        likely_lines = {number for number, line in numbered for word in words if word in line}

        def rename(node: Any) -> Any:
            if hasattr(node, "lineno") and likely_lines.isdisjoint(range(node.lineno, node.end_lineno + 1)):
                return node
            if (name := _dotted(node)) not in self.attributes:
                return walker.generic_visit(node)
            self.found.add(name)
            holder = ast.copy_location(ast.Constant(placeholder), node)
            return ast.copy_location(ast.Attribute(holder, self.attributes[name], node.ctx), node)

        walker = _walker(rename)
        definition.body = [rename(statement) for statement in definition.body]


class Surround(Change):
    """Puts the body inside a hook. See hooks.py."""

    TEMPLATE = """
try:
    with {hook!r}.call({arguments}) as {call}: pass
except {hook!r}.Answer as {call}_answer:
    return {call}_answer.value
"""

    def __init__(self, rank: int, hook: Hook) -> None:
        super().__init__(rank, hook)
        self.arguments = parameters_of(hook.generator_function)

    def edit(self, definition: ast.FunctionDef, placeholder: str, lines: list[str]) -> None:
        call = f"{placeholder}_call"

        def keep_result(node: Any) -> Any:
            if isinstance(node, (ast.expr, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                return node
            if not isinstance(node, ast.Return) or node.value is None:
                return walker.generic_visit(node)
            keep = ast.Attribute(ast.Name(call, ast.Load()), "keep", ast.Load())
            node.value = ast.Call(keep, [node.value], [])
            for added in (node.value, keep, keep.value):
                _place(added, node.lineno)
            return node

        walker = _walker(keep_result)
        text = self.TEMPLATE.format(hook=placeholder, arguments=self.arguments, call=call)
        frame: Any = parse(text).body[0]
        for node in ast.walk(frame):
            _place(node, definition.lineno)
        frame.body[0].body = [keep_result(statement) for statement in definition.body]
        definition.body = [frame]


def _walker(visit: Callable[[Any], Any]) -> ast.NodeTransformer:
    walker = ast.NodeTransformer()
    vars(walker)["visit"] = visit
    return walker


def _place(node: ast.AST, line: int) -> None:
    vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


class _Rewritten:
    def __init__(self, function: FunctionType) -> None:
        self.source = Source(stock_code(function.__code__), function.__globals__)
        self.changes: list[Change] = []
        self.code = function.__code__


def add(function: FunctionType, change: Change) -> None:
    record = _rewritten.get(function) or _Rewritten(function)
    if function.__code__ is not record.code:
        raise StandDown(f"the code of {function.__qualname__} was replaced by another library")
    _install(function, record, [*record.changes, change])


def remove(function: FunctionType, change: Change) -> None:
    record = _rewritten[function]
    _install(function, record, [each for each in record.changes if each is not change])


def is_ours(function: FunctionType) -> bool:
    return function.__code__ is _rewritten[function].code


def stock_code(code: CodeType) -> CodeType:
    """The code that torch has in place of this."""
    return _stock_codes[id(code)] if id(code) in _new_codes else code


def new_codes() -> list[CodeType]:
    return list(_new_codes.values())


def recompile(source: Source, changes: list[Change]) -> CodeType:
    module, definition = source.parse()
    inside_out = sorted(changes, key=lambda change: (isinstance(change, Surround), -change.rank))
    constants = {f"_torchfix_fx_{index}": change.constant for index, change in enumerate(inside_out)}
    for change, placeholder in zip(inside_out, constants, strict=True):
        change.edit(definition, placeholder, source.lines)
    code = source.compile(module)
    if code is None or code.co_freevars != source.code.co_freevars:
        raise StandDown(f"{source.code.co_name} in {source.code.co_filename} can't be recompiled")
    stock = {(each.co_name, each.co_firstlineno): each for each in code_tree(source.code)}
    return _fill_in(code, constants, stock)


def _fill_in(
    code: CodeType, constants: dict[str, object], stock: dict[tuple[str, int], CodeType]
) -> CodeType:
    def filled(value: Any) -> object:
        if type(value) is CodeType:
            return _fill_in(value, constants, stock)
        return constants.get(value, value) if type(value) is str else value

    values = tuple(map(filled, code.co_consts))
    if all(new is old for new, old in zip(values, code.co_consts, strict=True)):
        return code
    new = code.replace(co_consts=values)
    _stock_codes[id(new)] = stock[code.co_name, code.co_firstlineno]
    _new_codes[id(new)] = new
    for observer in observers:
        observer(new)
    return new


def _install(function: FunctionType, record: _Rewritten, changes: list[Change]) -> None:
    record.code = function.__code__ = recompile(record.source, changes) if changes else record.source.code
    record.changes = changes
    if changes:
        _rewritten[function] = record
    else:
        del _rewritten[function]
