"""Lets a function that looks a key up in a dict be compiled while other threads change the dict's other keys.

Symptom: InternalTorchDynamoError, with "dictionary changed size during iteration" or "mutated during iteration".
Cause: Dynamo loops over the whole live dict in Python, although it guards only on the keys that are used.
Upstream: fixed in torch 2.16, except for an object's __dict__.
Remove: when Dynamo loops over a copy of every dict, an object's `__dict__` included.

Its loops go over one copy instead. If any key isn't a literal, Dynamo guards on the keys' positions, so a copy
would not help. changed-containers takes that case.
"""

import sys
from collections import OrderedDict, defaultdict
from types import SimpleNamespace
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target, for_the_program
from torchfix_fx.editing.declaration import Range, covers

BUILDER, DICTS = "torch._dynamo.variables.builder", "torch._dynamo.variables.dicts"
# For a dict, `all` only asks whether its keys are literals. The others give its items, in one release or another.
NAMES = ("all", "value.items", "get_items_from_dict", "enumerate_items_with_dict_position")


def apply(edits: Edits) -> None:
    builder, dicts = sys.modules[BUILDER], sys.modules[DICTS]
    if covers(Range(None, "2.16"), torch.__version__):
        _copy_inputs(edits, builder)
    if hasattr(getattr(dicts, "SideEffectsProxyDict", None), "get_example_value_dict"):  # From torch 2.12.
        _copy_attributes(edits, dicts.SideEffectsProxyDict)


def _copy_attributes(edits: Edits, proxy: Any) -> None:
    def attributes_of(variable: object) -> object:
        live = for_the_program(proxy.get_example_value_dict, variable)
        return dict(live) if type(live) is dict else live

    edits.redirect(proxy.get_value___dict__, {"SideEffectsProxyDict.get_example_value_dict": attributes_of})


def _copy_inputs(edits: Edits, builder: Any) -> None:
    @edits.surround(builder.VariableBuilder._wrap, names=NAMES)
    def loop_over_a_copy(value: Any) -> AroundHook:
        kind = type(value)
        if kind is not dict and kind is not defaultdict and kind is not OrderedDict:
            return None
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
        return None


TARGETS = [
    Target(f"{BUILDER}:VariableBuilder._wrap", "self, value", until="2.16"),
    Target(f"{BUILDER}:ConstantVariable.is_literal", until="2.16"),
    Target(f"{DICTS}:SideEffectsProxyDict.get_value___dict__", "tx, vt", since="2.12"),
]
