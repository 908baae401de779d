"""Lets a function that looks a key up in a dict be compiled while other threads change the dict's other keys.

Symptom: InternalTorchDynamoError, with "dictionary changed size during iteration" or "mutated during iteration".
Cause: Dynamo loops over the whole live dict in Python, twice, although it guards only on the keys that are used.
Upstream: fixed in torch 2.16.
Remove: with support for torch 2.15.

Both loops go over one copy instead. If any key isn't a literal, Dynamo guards on the keys' positions, so a copy would
not help. changed-containers takes that case.
"""

import sys
from collections import OrderedDict, defaultdict
from types import SimpleNamespace
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target, for_the_program

MODULE = "torch._dynamo.variables.builder"
# For a dict, `all` only asks whether its keys are literals. The others give its items, in one release or another.
NAMES = ("all", "value.items", "get_items_from_dict", "enumerate_items_with_dict_position")


def apply(edits: Edits) -> None:
    builder = sys.modules[MODULE]

    @edits.surround(builder.VariableBuilder._wrap, names=NAMES)
    def loop_over_a_copy(value: Any) -> AroundHook:
        kind = type(value)
        if kind is not dict and kind is not defaultdict and kind is not OrderedDict:
            return
        # This is one step for other threads, unless a key's __hash__ or __eq__ is written in Python.
        copy = for_the_program(dict, value)
        if all(map(builder.ConstantVariable.is_literal, copy)):
            yield SimpleNamespace(
                all=lambda _: True,
                value_items=copy.items,
                get_items_from_dict=lambda _: copy.items(),
                enumerate_items_with_dict_position=lambda _: (
                    (position, *item) for position, item in enumerate(copy.items())
                ),
            )


TARGETS = [
    Target(f"{MODULE}:VariableBuilder._wrap", "self, value"),
    Target(f"{MODULE}:ConstantVariable.is_literal"),
]
