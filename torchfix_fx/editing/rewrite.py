"""Recompiles a function from its own source, with names pointing elsewhere or a hook around its body.

Python can't intercept a `global` statement, and rebinding a function misses everyone who imported it by
name. New code inside the same function object reaches every caller, adds no frame, and keeps the file name
and line numbers that tracebacks, warnings and TorchScript go by.

Guarantees: a function is changed only if its unedited source compiles to the running code. Taking the last
    change away puts back the very code object that it had.
Locks: the engine's lock is held throughout.
"""

from __future__ import annotations

import ast
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torchfix_fx.editing.changes import Change
from torchfix_fx.editing.functions import code_tree
from torchfix_fx.editing.source import Source
from torchfix_fx.errors import StandDown

# Both by the id of a new code object, for as long as it lives.
_new_codes: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_stock_codes: dict[int, CodeType] = {}
_rewritten: dict[FunctionType, _Rewritten] = {}
# Called with each new code object.
observers: list[Callable[[CodeType], object]] = []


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
    record = _rewritten.get(function)
    if record and change in record.changes:
        _install(function, record, [each for each in record.changes if each is not change])


def is_ours(function: FunctionType) -> bool:
    return function.__code__ is _rewritten[function].code


def stock_code(code: CodeType) -> CodeType:
    """The code that torch has in place of this."""
    return _stock_codes[id(code)] if id(code) in _new_codes else code


def new_codes() -> list[CodeType]:
    return list(_new_codes.values())


def everything() -> list[tuple[FunctionType, Source, list[Change]]]:
    return [(function, record.source, record.changes) for function, record in _rewritten.items()]


def edit(definition: ast.FunctionDef, source: Source, changes: list[Change]) -> dict[str, Change]:
    """Make the changes in the function's tree. Returns them by the placeholder that each has put there."""
    in_order = sorted(changes, key=lambda change: change.order())
    placed = {f"_torchfix_fx_{index}": change for index, change in enumerate(in_order)}
    for placeholder, change in placed.items():
        change.edit(definition, placeholder, source)
    return placed


def recompile(source: Source, changes: list[Change]) -> CodeType:
    module, definition = source.parse()
    constants = {name: change.constant for name, change in edit(definition, source, changes).items()}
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
