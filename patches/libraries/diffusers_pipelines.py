"""Gives each call of a diffusers pipeline its own schedulers, and its own view of what it stores on the pipeline.

Symptom: images are made with another call's guidance scale or timesteps; "index ... is out of bounds" in a scheduler.
Cause: a call keeps its options on the pipeline, and its position in the scheduler.
Upstream: no report known.
Remove: when a call keeps its options and its scheduler's state to itself.

A call that is alone uses the pipeline's own scheduler, as on stock diffusers. One that finds it in use gets a copy. If
the program has put a function on the scheduler, such as a wrapper of `step`, that would lead back to the original, so
those calls take turns.

Outside a call, a pipeline shows the last value that any call stored. Setting `_interrupt` there stops every call.
"""

import copy
import sys
import weakref
from contextlib import ExitStack
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import blocks, lock_order
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.isolation.locks import Lock
from torchfix_fx.native import mutex
from torchfix_fx.patches.libraries.subclasses import around_methods

MODULE = "diffusers.pipelines.pipeline_utils"
# The components that keep the progress of a call.
STEPPERS = {
    "diffusers.schedulers.scheduling_utils": "SchedulerMixin",
    "diffusers.guiders.guider_utils": "BaseGuidance",
}
EFFECTS = ["Wraps `__call__` of each pipeline class that is defined later."]
ONLY_LINES_WITH = {"DiffusionPipeline.__setattr__": ("__setattr__",)}

# By the id of the scheduler. An entry lasts only as long as the calls that use it.
_locks = weakref.WeakValueDictionary[int, Lock]()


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
    with ExitStack() as stack:
        call = stack.enter_context(_Call(pipeline, {}))
        for name, stepper in shared.items():
            if any(map(callable, vars(stepper).copy().values())):
                stack.enter_context(_lock_of(stepper).hold())
            elif not _claim(stepper, call):
                call.attributes[name] = _copy_of(stepper, pipeline)
            call.attributes.setdefault(name, stepper)
        yield
    return None


def _claim(stepper: object, call: _Call) -> bool:
    """It lasts until the call ends."""
    key = (_claim, id(stepper))
    with mutex:
        is_free = not any(key in each.values for each in blocks.of_all_threads())
        if is_free:
            call.values[key] = True
        return is_free


def _lock_of(stepper: object) -> Lock:
    with mutex:
        return _locks.setdefault(id(stepper), Lock(lock_order.SCHEDULER, insists=True))


def _copy_of(stepper: object, pipeline: object) -> object:
    # It may refer to the pipeline or to a model, and those stay shared. A copy of a generator would repeat its numbers.
    state, own = vars(stepper).copy(), copy.copy(stepper)
    generators = [each for each in state.values() if isinstance(each, torch.Generator)]
    kept = {id(each): each for each in (pipeline, *vars(pipeline).copy().values(), *generators)}
    vars(own).update(copy.deepcopy(state, kept | {id(stepper): own}))
    return own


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
