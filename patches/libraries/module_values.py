"""Gives a block values of its own on each of a model's modules, in a form that compiled code can read.

    getattr(module, HOLDER).seen  ->  the values of each block that this thread sees, innermost first

Guarantees: Dynamo can trace `holding`, and its guards check the calling thread's values. They don't depend on which
    module it is, so a model's repeated layers still share their code. The search in blocks.py offers neither.
    A deep copy of a module has no such values.
Assumes: the patch has called `reach_helpers`, and has set HOLDER to None on the modules' classes. Otherwise Dynamo
    may not guard on its absence.
Locks: the mutex, to give a module its holder.
"""

from typing import Any

from torchfix_fx.editing import AroundHook, Edits, context
from torchfix_fx.isolation import blocks
from torchfix_fx.isolation.blocks import Block, this_thread
from torchfix_fx.native import ThreadLocal, mutex

HOLDER = "_torchfix_fx_values"
Values = dict[str, Any]


class _Holder(ThreadLocal):
    def __init__(self) -> None:
        self.seen: list[Values] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


class ModuleValues(Block):
    def __init__(self) -> None:
        super().__init__({ModuleValues: True})
        self.given: list[tuple[_Holder, Values]] = []
        self.own_lists: list[list[Values]] = []

    def give(self, module: object, name: str, value: object) -> Values:
        with mutex:
            holder = vars(module)[HOLDER] = vars(module).get(HOLDER) or _Holder()
        values = {name: value}
        self.given.append((holder, values))
        self.own_lists.append(holder.seen)
        holder.seen.insert(0, values)
        return values

    def end(self) -> None:
        for _, values in self.given:
            values.clear()
        for seen in self.own_lists:
            seen[:] = [values for values in seen if values]
        super().end()


def holding(module: object, name: str) -> list[Values]:
    """The module's values that have this name and that this thread sees, innermost first."""
    holder = getattr(module, HOLDER, None)
    return [] if holder is None else [values for values in holder.seen if name in values]


def _given_by(some: tuple[Block, ...]) -> list[tuple[_Holder, Values]]:
    return [each for block in some if isinstance(block, ModuleValues) for each in block.given]


@context
def _as_helper() -> AroundHook:
    """A pool's worker may have been started inside blocks that this job has nothing to do with."""
    given = _given_by(this_thread.helped)
    before = {holder: holder.seen for holder, _ in (*_given_by(this_thread.started_in), *given)}
    try:
        for holder in before:
            holder.seen = []
        for holder, values in given:
            holder.seen.insert(0, values)
        yield
    finally:
        for holder, seen in before.items():
            holder.seen = seen


def reach_helpers(edits: Edits) -> None:
    edits.register(blocks.also_handed_over, lambda: _as_helper)
