"""Finds the context managers that can decorate a function, and that write to themselves as they are entered.

Every call of the decorated function then shares what one call saved. No stress operation has to use them.
"""

import ast
import sys
from pathlib import Path
from types import FunctionType

import torch

from shared_state.scan import ATTRIBUTE, sites_in
from shared_state.tracer import Write
from torchfix_fx.editing import rewrite

ROOT = Path(torch.__path__[0])
# These two of torch's base classes enter a new copy for each call.
COPYING_BASES = {"_DecoratorContextManager", "_NoParamDecoratorContextManager"}


def _can_decorate(definition):
    bases = {ast.unparse(base).rpartition(".")[2] for base in definition.bases}
    members = {getattr(each, "name", None) for each in definition.body}
    members |= {ast.unparse(each.targets[0]) for each in definition.body if isinstance(each, ast.Assign)}
    if bases & COPYING_BASES or "_recreate_cm" in members:
        return False
    return "__call__" in members or any(base.endswith("ContextDecorator") for base in bases)


def _is_patched(module, name):
    """A patch makes a copy for each call, or has edited the class's `__enter__`, or a function that its call uses."""
    members = vars(getattr(sys.modules.get(module), name, object))
    call = members.get("__call__")
    used = [call.__globals__.get(each) for each in call.__code__.co_names] if call else []
    codes = [each.__code__ for each in (members.get("__enter__"), *used) if type(each) is FunctionType]
    return "_recreate_cm" in members or any(rewrite.stock_code(code) is not code for code in codes)


def _saved_on_entry(path, definition):
    """Each attribute, with its line."""
    for method in (each for each in definition.body if getattr(each, "name", None) == "__enter__"):
        for line in range(method.lineno, method.end_lineno + 1):
            for site in sites_in(str(path)).get(line, ()):
                names = (*site.owner, site.name) if site.kind == ATTRIBUTE else site.owner
                if names[0] == "self" and len(names) > 1:
                    yield names[1], line


def unpatched_writes():
    for path in sorted(ROOT.rglob("*.py")):
        file, source = path.relative_to(ROOT), path.read_bytes()
        if "testing" in file.parts or b"def __enter__" not in source:
            continue
        module = ".".join(("torch", *file.with_suffix("").parts)).removesuffix(".__init__")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef) and _can_decorate(node) and not _is_patched(module, node.name):
                for attribute, line in _saved_on_entry(path, node):
                    yield Write(
                        f"{module}:{node.name}.{attribute}", f"{file}:{line}", under_compile_lock=False
                    )
