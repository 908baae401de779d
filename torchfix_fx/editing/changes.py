"""The changes that can be made to a function's syntax tree.

Each puts one placeholder string into the tree, which rewrite.py replaces with the change's `constant`.

Guarantees: line numbers stay. cloudpickle and dill save some functions by value, constants and all. Each constant
    then turns into one that makes the code act as the stock code does, and that loads without this package.
"""

import ast
import builtins
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

from torchfix_fx.editing.functions import parameters_of
from torchfix_fx.editing.hooks import EVERY_ARGUMENT, Hook
from torchfix_fx.editing.source import Source, parse
from torchfix_fx.errors import StandDown

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Change:
    """One patch's change to a function. Changes nest by rank, the lowest outermost."""

    rank: int
    constant: object
    patch: str | None = None

    def order(self) -> tuple[int, int]:
        """When to apply it. Parts are found by name, so they go before any renaming."""
        return 1, -self.rank

    def edit(self, definition: ast.FunctionDef, placeholder: str, source: Source) -> None:
        raise NotImplementedError

    def parts(self) -> dict[str, object]:
        """The package's objects that the edited code uses, by the attribute of the constant that leads to each."""
        raise NotImplementedError


class _Reference:
    """Lets code refer to any object, hashable or not."""

    raised: object = True

    def __init__(self, holder: object, stock: Callable[[], dict[str, object]]) -> None:
        self.holder, self.stock = holder, stock

    def __reduce__(self) -> tuple[Any, ...]:
        return type, ("Stock", (), {"holder": SimpleNamespace(**self.stock()), "raised": True})


def meaning_of(name: str, scope: dict[str, Any]) -> Any:
    """What a (dotted) name means in a module."""
    first, *attributes = name.split(".")
    return functools.reduce(getattr, attributes, scope[first] if first in scope else vars(builtins)[first])


class Rename(Change):
    """Makes (dotted) names mean attributes of a holder."""

    def __init__(
        self, rank: int, scope: dict[str, Any], holder: object, attributes: Mapping[str, str]
    ) -> None:
        def stock_meanings() -> dict[str, object]:
            return {attribute: meaning_of(name, scope) for name, attribute in attributes.items()}

        self.rank, self.constant = rank, _Reference(holder, stock_meanings)
        self.holder, self.attributes, self.found = holder, attributes, set[str]()

    def parts(self) -> dict[str, object]:
        own = vars(self.holder) if type(self.holder) is SimpleNamespace else {}
        return {f"holder.{name}": own.get(name, self.holder) for name in self.attributes.values()}

    def edit(self, definition: ast.FunctionDef, placeholder: str, source: Source) -> None:
        likely_lines = source.lines_with(self.attributes, definition)

        def rename(node: Any) -> Any:
            if _is_outside(node, likely_lines):
                return node
            if (name := _dotted(node)) not in self.attributes:
                return _descend(node, rename)
            self.found.add(name)
            return _path(ast.Constant(placeholder), f"holder.{self.attributes[name]}", node)

        definition.body = _each(definition.body, rename)


class Relocate(Change):
    """Makes globals mean attributes of `holder.values`, which is another object on each thread.

    The real global still gets each write, for whatever reads the module's dict. A generator keeps to the values
    of the thread that started it, so a `with` block that ends on another thread puts back the right ones.

    A holder of flags has `raised`, which is empty while all are False on all threads. Reading it is faster.
    """

    def __init__(self, rank: int, module: str, holder: object, names: Collection[str]) -> None:
        self.rank, self.names, self.has_flags = rank, names, hasattr(holder, "raised")
        self.constant = _Reference(holder, lambda: {"values": sys.modules[module]})
        self.holder, self.constant.raised = holder, getattr(holder, "raised", True)

    def parts(self) -> dict[str, object]:
        return {"holder.values": self.holder}

    def edit(self, definition: ast.FunctionDef, placeholder: str, source: Source) -> None:
        likely_lines, first_values = source.lines_with(self.names, definition), f"{placeholder}_values"
        is_generator, scopes_entered = source.code.co_flags & inspect.CO_GENERATOR, list[ast.AST]()

        def value_of(name: str, place: ast.AST) -> ast.expr:
            if is_generator and not scopes_entered:
                return _path(ast.Name(first_values, ast.Load()), name, place)
            value = _path(ast.Constant(placeholder), f"holder.values.{name}", place)
            if self.has_flags and type(getattr(place, "ctx", None)) is ast.Load:
                raised, no = _path(ast.Constant(placeholder), "raised", place), ast.Constant(False)
                return ast.copy_location(ast.IfExp(raised, value, ast.copy_location(no, place)), place)
            return value

        def relocate(node: Any) -> Any:
            if _is_outside(node, likely_lines):
                return node
            if type(node) is ast.Name and node.id in self.names:
                return value_of(node.id, node)
            if isinstance(node, _SCOPES):
                scopes_entered.append(node)
                _descend(node, relocate)
                return scopes_entered.pop()
            written = [name for name in _assigned_by(node) if name in self.names]
            return [_descend(node, relocate), *(_assign(name, value_of(name, node)) for name in written)]

        definition.body = _each(definition.body, relocate)
        if is_generator:
            binding = _path(ast.Constant(placeholder), "holder.values", _place(ast.Pass(), definition.lineno))
            definition.body.insert(0, _assign(first_values, binding))


class Surround(Change):
    """Puts the body, or a part of it, inside a hook. `Edits.surround` explains the options."""

    TEMPLATE = """
try:
    with {hook!r}.run([{arguments}]) as {run}: pass
except {hook!r}.Return as {run}_return:
    return {run}_return.value
"""

    def __init__(self, rank: int, hook: Hook, part: str | None = None, names: Collection[str] = ()) -> None:
        self.rank, self.constant, self.part, self.names = rank, hook, part, names
        self.hook = hook

    def parts(self) -> dict[str, object]:
        return {"run": self.hook.generator_function}

    def order(self) -> tuple[int, int]:
        # A hook on the body goes around those that are there. One on a `with` statement goes inside them.
        return (2, -self.rank) if self.part is None else (0, self.rank)

    def edit(self, definition: ast.FunctionDef, placeholder: str, source: Source) -> None:
        names = [node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
        every = ", ".join(f"{name!r}: {name}" for name in names)
        self.arguments = parameters_of(self.hook.generator_function).replace(EVERY_ARGUMENT, f"{{{every}}}")
        if self.part is None:
            definition.body = [self._around(definition.body, placeholder, definition)]
            return
        statements = [node for node in ast.walk(definition) if isinstance(node, ast.With)]
        parts = [
            each for each in statements if any(_dotted(item.context_expr) == self.part for item in each.items)
        ]
        if not parts:
            raise StandDown(f"{definition.name} has no `with {self.part}`")
        for part in parts:
            _replace(definition, part, self._around([part], placeholder, part))

    def _around(self, body: list[Any], placeholder: str, place: Any) -> ast.stmt:
        run = f"{placeholder}_run"

        def connect(node: Any) -> Any:
            if isinstance(node, _SCOPES) or (isinstance(node, ast.expr) and not self.names):
                return node
            if (name := _dotted(node)) in self.names and type(node.ctx) is ast.Load:
                has_yielded = _path(ast.Name(run, ast.Load()), "is_waiting", node)
                meaning = _path(ast.Name(run, ast.Load()), f"yielded.{name.replace('.', '_')}", node)
                return ast.copy_location(ast.IfExp(has_yielded, meaning, node), node)
            _descend(node, connect)
            if isinstance(node, ast.Return) and node.value is not None:
                here = _place(ast.Name(run, ast.Load()), node.lineno)
                keep = _path(ast.Constant(placeholder), "keep", here)
                node.value = _place(ast.Call(keep, [here, node.value], []), node.lineno)
            return node

        frame = self._frame(placeholder, run, place)
        frame.body[0].body = _each(body, connect)
        return frame

    def _frame(self, placeholder: str, run: str, place: Any) -> Any:
        text = self.TEMPLATE.format(hook=placeholder, arguments=self.arguments, run=run, part=self.part)
        frame: Any = parse(text).body[0]
        for node in ast.walk(frame):
            # Nodes with no line, such as Load, are shared by all trees in the process.
            if "lineno" in node._attributes:
                _place(node, place.lineno)
        frame.end_lineno = frame.body[0].end_lineno = place.end_lineno  # Later changes go by a node's lines.
        return frame


class SurroundInDecorator(Surround):
    """Puts a hook around a `with` statement in a decorator's closure, which becomes a function of the program's.

    Copies of that code are handed to Dynamo, so it can hold no object of ours. It looks for the hook on the
    statement's context manager, and does without if none is there. The hook can't give a `Return`.
    """

    ATTRIBUTE = "_torchfix_fx_hook"
    TEMPLATE = """
if not torch.compiler.is_dynamo_compiling() and ({run} := getattr({part}, {hook!r}, None)):
    with {run}.run([{arguments}]): pass
else: pass
"""

    def __init__(self, rank: int, hook: Hook, part: str) -> None:
        super().__init__(rank, hook, part)
        self.constant = self.ATTRIBUTE

    def _around(self, body: list[Any], placeholder: str, place: Any) -> ast.stmt:
        frame = self._frame(placeholder, f"{placeholder}_hook", place)
        frame.body[0].body, frame.orelse = body, body.copy()
        return frame


def _each(nodes: list[Any], visit: Callable[[Any], Any]) -> list[Any]:
    """A visit may give several nodes for one."""
    visited = [visit(node) if isinstance(node, ast.AST) else node for node in nodes]
    return [node for each in visited for node in (each if type(each) is list else [each])]


def _descend(node: Any, visit: Callable[[Any], Any]) -> Any:
    for field, old in ast.iter_fields(node):
        if type(old) is list:
            setattr(node, field, _each(old, visit))
        elif isinstance(old, ast.AST):
            setattr(node, field, _each([old], visit)[0])
    return node


def _replace(tree: ast.AST, old: ast.AST, new: ast.AST) -> ast.AST:
    return new if tree is old else _descend(tree, lambda node: _replace(node, old, new))


def _is_outside(node: Any, lines: set[int]) -> bool:
    return hasattr(node, "lineno") and lines.isdisjoint(range(node.lineno, node.end_lineno + 1))


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def _assigned_by(node: ast.AST) -> list[str]:
    if not isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign)):
        return []
    return [each.id for each in ast.walk(node) if type(each) is ast.Name and type(each.ctx) is ast.Store]


def _path(start: ast.expr, attributes: str, place: Any) -> ast.expr:
    """`start.attributes`, in place of another node: it is read or written as that was."""
    node: Any = ast.copy_location(start, place)
    for attribute in attributes.split("."):
        node = ast.copy_location(ast.Attribute(node, attribute, ast.Load()), place)
    node.ctx = getattr(place, "ctx", node.ctx)
    return node


def _assign(name: str, value: ast.expr) -> ast.Assign:
    target = ast.copy_location(ast.Name(name, ast.Store()), value)
    return ast.copy_location(ast.Assign([target], value), value)


def _place(node: Any, line: int) -> Any:
    vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return node
