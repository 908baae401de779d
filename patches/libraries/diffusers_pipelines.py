"""Gives each call of a diffusers pipeline its own schedulers, and its own view of what it stores on the pipeline.

Symptom: images are made with another call's guidance scale or timesteps; "index ... is out of bounds" in a scheduler.
Cause: a call keeps its options on the pipeline, and its position in the scheduler.
Upstream: no report known.
Remove: when a call keeps both to itself.

Outside a call, a pipeline shows the last value that any call stored, and a scheduler gets what a call has changed
when that call ends. Setting `_interrupt` from outside stops every call.
"""

import copy
import sys
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import blocks
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.patches.libraries.subclasses import around_methods

MODULE = "diffusers.pipelines.pipeline_utils"
# The components that keep the progress of a call.
STEPPERS = {
    "diffusers.schedulers.scheduling_utils": "SchedulerMixin",
    "diffusers.guiders.guider_utils": "BaseGuidance",
}
EFFECTS = ["Wraps `__call__` of each pipeline class that is defined later."]
ONLY_LINES_WITH = {"DiffusionPipeline.__setattr__": ("__setattr__",)}


class _Call(Block):
    def __init__(self, pipeline: object, attributes: dict[str, object]) -> None:
        super().__init__({_key(pipeline): True})
        self.attributes = attributes


def _key(pipeline: object) -> object:
    return _Call, id(pipeline)


def steppers_of(pipeline: object) -> dict[str, Any]:
    kinds = tuple(getattr(sys.modules.get(module), name, ()) for module, name in STEPPERS.items())
    return {name: value for name, value in vars(pipeline).copy().items() if isinstance(value, kinds)}


def _in_a_block(pipeline: Any, options: dict[str, Any]) -> AroundHook:
    outer, shared = blocks.find(_key(pipeline)), steppers_of(pipeline)
    if outer is not None and outer.home is blocks.this_thread.own:
        # A subclass is calling its parent's `__call__`.
        return None
    # A scheduler may refer to the pipeline or to a model. Those are not to be copied.
    copies: dict[int, Any] = {id(each): each for each in (pipeline, *vars(pipeline).copy().values())}
    for stepper in shared.values():
        copies[id(stepper)] = copy.copy(stepper)
    own = {name: copies[id(stepper)] for name, stepper in shared.items()}
    at_first = {name: copy.deepcopy(vars(stepper), copies) for name, stepper in own.items()}
    for name, stepper in own.items():
        vars(stepper).update(at_first[name])
    try:
        with _Call(pipeline, dict(own)):
            yield
    finally:
        for name, stepper in own.items():
            state, before = vars(stepper), at_first[name]
            changed = {key: state[key] for key in state if key not in before or state[key] is not before[key]}
            vars(shared[name]).update(changed)


def apply(edits: Edits) -> None:
    base = sys.modules[MODULE].DiffusionPipeline
    stock_read = base.__getattribute__

    def read(pipeline: object, name: str) -> object:
        value, call = stock_read(pipeline, name), blocks.find(_key(pipeline))
        return value if call is None else call.attributes.get(name, value)

    @edits.surround(base.__setattr__)
    def write(self: object, name: str, value: object) -> AroundHook:
        yield
        key = _key(self)
        # What a property's setter has stored comes here under its own name.
        if (call := blocks.find(key)) is not None and name in vars(self):
            call.attributes[name] = value
        elif name == "_interrupt":
            for each in blocks.of_all_threads():
                if isinstance(each, _Call) and key in each.values:
                    each.attributes[name] = value

    edits.set(base, "__getattribute__", read)
    around_methods(edits, base, ["__call__"], _in_a_block)


TARGETS = [Target(f"{MODULE}:DiffusionPipeline.__setattr__", "self, name, value")]
