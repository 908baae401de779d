"""Shows the operator kernels that export's run_decompositions swaps in to its own thread only.

Symptom: a trace, export or compile beside run_decompositions fails, or gets that call's decompositions.
Cause: it replaces the Python kernels and fake rules of composite operators for the whole process.
Upstream: no report known.
Remove: when run_decompositions passes its table to the tracer, and leaves the operators alone.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.editing.edits import SET
from torchfix_fx.isolation import switches
from torchfix_fx.native import ThreadLocal

PROGRAM, FAKE = "torch.export.exported_program", "torch._subclasses.fake_impls"
TABLES = ("py_kernels", "_dispatch_cache")
EFFECTS = ["During run_decompositions, gives OpOverload two properties that answer each thread for itself."]


class _Own(ThreadLocal):
    def __init__(self, shared_rules: dict[Any, Any]) -> None:
        self.op_implementations_dict = shared_rules
        self.tables: dict[int, dict[str, Any]] = {}  # id(operator) -> this thread's copies of its TABLES

    def table(self, name: str) -> property:
        return property(
            lambda operator: self.tables.get(id(operator), vars(operator))[name],
            lambda operator, value: vars(operator).update({name: value}),
        )

    def has_rule(self, operator: Any) -> bool:
        return operator in self.op_implementations_dict

    @contextmanager
    def copies(self, operators: Any) -> Iterator[None]:
        tables, rules = self.tables, self.op_implementations_dict
        before = rules.copy()
        after = before.copy()
        try:
            self.op_implementations_dict = after
            self.tables = tables | {
                id(each): {"py_kernels": each.py_kernels.copy(), "_dispatch_cache": {}} for each in operators
            }
            yield
        finally:
            self.tables, self.op_implementations_dict = tables, rules
            # What torch leaves changed, or an import registered meanwhile, holds for everyone.
            rules.update({operator: after[operator] for operator in after.keys() - before.keys()})
            for operator in before.keys() - after.keys():
                rules.pop(operator, None)


def apply(edits: Edits) -> None:
    program, fake, overload = sys.modules[PROGRAM], sys.modules[FAKE], sys.modules["torch._ops"].OpOverload
    own = _Own(fake.op_implementations_dict)

    checks = fake.op_implementations_checks
    place = [check for check, _ in checks].index(fake.op_implementations_dict.__contains__)
    edits.note(f"{FAKE}:op_implementations_checks", SET, partial(checks.__setitem__, place, checks[place]))
    checks[place] = (own.has_rule, checks[place][1])
    edits.redirect_in_module(fake, own, "op_implementations_dict")

    @contextmanager
    def properties() -> Iterator[None]:  # Only for the while, since every traced operator reads them.
        temporary = Edits()
        try:
            for name in TABLES:
                temporary.set(overload, name, own.table(name))
            yield
        finally:
            temporary.undo()

    tables_per_thread = switches.nested(properties)

    def on_own_copies(operators: Any) -> AroundHook:
        with tables_per_thread() if operators else nullcontext(), own.copies(operators):
            yield

    override = program._override_composite_implicit_decomp
    if "ops_to_preserve" in inspect.signature(override).parameters:  # torch 2.5.
        edits.surround(override)(lambda ops_to_preserve: on_own_copies(ops_to_preserve))
    else:
        edits.surround(override)(lambda cia_ops_to_callable: on_own_copies(cia_ops_to_callable))


TARGETS = [
    Target(
        f"{PROGRAM}:_override_composite_implicit_decomp",
        "(ops_to_preserve, decomp_table|cia_ops_to_callable)(, safe)?",
    ),
    Target(f"{FAKE}:dispatch_to_op_implementations_dict", "fake_mode, func, args, kwargs"),
    Target(f"{FAKE}:op_implementations_checks"),
    Target("torch._ops:OperatorBase.py_impl", "self, k"),
]
