"""Finds the places in a source file that write to something other than a local variable."""

import ast
import functools
import tokenize
from collections import defaultdict
from typing import NamedTuple

MUTATORS = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"}
MUTATORS |= {"remove", "setdefault", "update"}
GLOBAL, ATTRIBUTE, CONTENTS, BY_NAME = "global", "attribute", "contents", "setattr"


class Site(NamedTuple):
    kind: str
    owner: tuple[str, ...]  # A variable and its attributes: ("torch", "backends").
    name: str | tuple[str, ...] = ""  # What is written. For BY_NAME, the variable that holds its name.


def path_of(node):
    """Items of a container count as the container. None for any other expression."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Subscript):
        return path_of(node.value)
    if isinstance(node, ast.Attribute) and (base := path_of(node.value)):
        return base if _has_subscript(node.value) else (*base, node.attr)
    return None


def _has_subscript(node):
    return any(isinstance(each, ast.Subscript) for each in ast.walk(node))


class _Scanner(ast.NodeVisitor):
    def __init__(self):
        self.sites, self.declared_global = defaultdict(list), set()

    def add(self, node, kind, owner, name=""):
        if (path := path_of(owner)) is not None:
            site = Site(CONTENTS, path) if _has_subscript(owner) else Site(kind, path, name)
            self.sites[node.lineno].append(site)

    def visit_FunctionDef(self, node):
        outer, self.declared_global = self.declared_global, set()
        self.generic_visit(node)
        self.declared_global = outer

    def visit_Global(self, node):
        self.declared_global.update(node.names)

    def visit_Name(self, node):
        if node.id in self.declared_global and not isinstance(node.ctx, ast.Load):
            self.sites[node.lineno].append(Site(GLOBAL, (node.id,), node.id))

    def visit_Attribute(self, node):
        if not isinstance(node.ctx, ast.Load):
            self.add(node, ATTRIBUTE, node.value, node.attr)
        self.generic_visit(node)

    def visit_Subscript(self, node):
        if not isinstance(node.ctx, ast.Load):
            self.add(node, CONTENTS, node.value)
        self.generic_visit(node)

    def visit_Call(self, node):
        if isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
            self.add(node, CONTENTS, node.func.value)
        elif path_of(node.func) in (("setattr",), ("delattr",)) and len(node.args) > 1:
            owner, name = node.args[:2]
            if isinstance(name, ast.Constant):
                self.add(node, ATTRIBUTE, owner, name.value)
            else:
                self.add(node, BY_NAME, owner, path_of(name) or ())
        self.generic_visit(node)


@functools.cache
def sites_in(filename):
    """By line number."""
    scanner = _Scanner()
    with tokenize.open(filename) as file:
        scanner.visit(ast.parse(file.read()))
    return dict(scanner.sites)
