"""Gives each call of a diffusers pipeline its own schedulers, and its own view of what it stores on the pipeline.

Symptom: images are made with another call's guidance scale or timesteps; "index ... is out of bounds" in a scheduler.
Cause: a call keeps its options on the pipeline, and its position in the scheduler.
Upstream: no report known.
Remove: when a call keeps its options and its scheduler's state to itself.

A call that is alone uses the pipeline's own scheduler, as on stock diffusers. One that finds it in use gets a copy. If
the program has put a function on the scheduler, such as a wrapper of `step`, that would lead back to the original, so
those calls take turns.

An attribute that a call has stored becomes a property of the pipeline's class, which gives each call its own value.
Outside a call, it gives the last value that any call stored. What is assigned there, such as `_interrupt`, reaches
every call that is running, unless it is a scheduler.
"""

import copy
import sys
import weakref
from contextlib import ExitStack
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import blocks, lock_order
from torchfix_fx.isolation.locks import Lock
from torchfix_fx.native import mutex
from torchfix_fx.patches.libraries.module_values import HOLDER, ModuleValues, Values, holding, reach_helpers
from torchfix_fx.patches.libraries.subclasses import around_methods

MODULE = "diffusers.pipelines.pipeline_utils"
# The components that keep the progress of a call.
STEPPERS = {
    "diffusers.schedulers.scheduling_utils": "SchedulerMixin",
    "diffusers.guiders.guider_utils": "BaseGuidance",
}
EFFECTS = [
    "Wraps `__call__` of each pipeline class that is defined later.",
    "Gives a pipeline's class a property for each scheduler, and for each attribute that a call stores.",
]
ONLY_LINES_WITH = {"DiffusionPipeline.__setattr__": ("__setattr__",)}

# By the id of the scheduler. An entry lasts only as long as the calls that use it.
_locks = weakref.WeakValueDictionary[int, Lock]()


class _Call(ModuleValues):
    def __init__(self, pipeline: object) -> None:
        super().__init__()
        self.values[_key(pipeline)] = True
        self.attributes = self.give(pipeline, HOLDER, pipeline)


def _key(pipeline: object) -> object:
    return _Call, id(pipeline)


def steppers_of(pipeline: object) -> dict[str, Any]:
    kinds = tuple(getattr(sys.modules.get(module), name, ()) for module, name in STEPPERS.items())
    return {name: value for name, value in vars(pipeline).copy().items() if isinstance(value, kinds)}


def _in_a_block(edits: Edits, pipeline: Any) -> AroundHook:
    if blocks.own(_key(pipeline)):  # A subclass is calling its parent's `__call__`.
        return None
    shared = steppers_of(pipeline)
    with ExitStack() as stack:
        in_turns = [
            name
            for name, stepper in shared.items()
            if not _make_per_call(edits, type(pipeline), name) or _has_a_wrapper(stepper)
        ]
        for name in in_turns:
            stack.enter_context(_lock_of(shared[name]).hold())
        call = stack.enter_context(_Call(pipeline))
        for name, stepper in shared.items():
            use = (_in_a_block, id(stepper))
            if outer := blocks.own(use):  # One pipeline is calling another.
                call.values[use] = outer.values[use]
            elif name not in in_turns and (parent := blocks.helped(use)):
                current = parent.values.get(use, stepper)
                call.values[use] = _copy_of(stepper, _state_of(current), pipeline)
            elif (state := _claim(stepper, call)) is None or name in in_turns:
                call.values[use] = stepper
            else:
                call.values[use] = _copy_of(stepper, state, pipeline)
            call.attributes[name] = call.values[use]
        yield
    return None


def _has_a_wrapper(stepper: object) -> bool:
    """Other callable objects, such as a noise sampler, are the scheduler's own state."""
    return any(
        isinstance(value, (FunctionType, MethodType, partial))
        or (callable(value) and hasattr(type(stepper), name))
        for name, value in vars(stepper).copy().items()
    )


def _claim(stepper: object, call: _Call) -> dict[str, Any] | None:
    """Gives None if the call now has the stepper. If another has, gives its state from before that one began.

    Its present state can't be copied, since the other call is changing it.
    """
    key = (_claim, id(stepper))
    with mutex:
        for each in blocks.of_all_threads():
            if (state := each.values.get(key)) is not None:
                return state
        call.values[key] = _state_of(stepper)
        return None


def _state_of(stepper: object) -> dict[str, Any]:
    state = vars(stepper).copy()
    return {name: value.copy() if type(value) in (list, dict) else value for name, value in state.items()}


def _lock_of(stepper: object) -> Lock:
    with mutex:
        return _locks.setdefault(id(stepper), Lock(lock_order.SCHEDULER, insists=True))


def _copy_of(stepper: object, state: dict[str, Any], pipeline: object) -> object:
    # It may refer to the pipeline or to a model, and those stay shared. A copy of a generator would repeat its numbers.
    own = copy.copy(stepper)
    generators = [each for each in state.values() if isinstance(each, torch.Generator)]
    kept = {id(each): each for each in (pipeline, *vars(pipeline).copy().values(), *generators)}
    own.__dict__ = copy.deepcopy(state, kept | {id(stepper): own})
    return own


def _places(pipeline: Any, name: str) -> list[Values]:
    """Where an attribute is kept: with each call that this thread sees, innermost first, and last on the pipeline."""
    # A shallow copy of a pipeline has the same holder.
    own = [values for values in holding(pipeline, name) if values.get(HOLDER) is pipeline]
    return [*own, pipeline._torchfix_fx_dict]


def _make_per_call(edits: Edits, kind: type, name: str) -> bool:
    """With a property, since Dynamo can trace that, and can't trace a `__getattribute__`.

    Returns False if the class has an attribute of its own by that name, which is left alone.
    """

    # cloudpickle saves these functions with a script's own class, so they have to work without the package.
    def places_of(pipeline: Any) -> list[Values]:
        find = getattr(type(pipeline), "_torchfix_fx_places", None)
        return [vars(pipeline)] if find is None else find(pipeline, name)

    def read(pipeline: Any) -> object:
        for values in places_of(pipeline):
            if name in values:
                return values[name]
        raise AttributeError(name)

    def write(pipeline: Any, value: object) -> None:
        places = places_of(pipeline)
        places[0][name] = places[-1][name] = value

    def delete(pipeline: Any) -> None:
        for values in places_of(pipeline):
            values.pop(name, None)

    with mutex:
        if not hasattr(kind, name):
            edits.set(kind, name, property(read, write, delete))
        return getattr(getattr(getattr(kind, name), "fget", None), "__code__", None) == read.__code__


def apply(edits: Edits) -> None:
    base = sys.modules[MODULE].DiffusionPipeline

    @edits.surround(base.__setattr__)
    def write(self: object, name: str, value: object) -> AroundHook:
        yield
        key = _key(self)
        if name not in vars(self):
            return None
        if (call := blocks.find(key)) is not None:
            _make_per_call(edits, type(self), name)
            call.attributes[name] = value
        elif name not in steppers_of(self):
            for each in blocks.of_all_threads():
                if isinstance(each, _Call) and key in each.values:
                    each.attributes[name] = value

    reach_helpers(edits)
    edits.set(base, HOLDER, None)
    edits.set(base, "_torchfix_fx_places", _places)
    # Older releases of Dynamo take a lookup in `__dict__` for one of the attribute, which would never end.
    edits.set(base, "_torchfix_fx_dict", property(vars))
    around_methods(edits, base, ["__call__"], lambda pipeline, _: _in_a_block(edits, pipeline))


TARGETS = [Target(f"{MODULE}:DiffusionPipeline.__setattr__", "self, name, value")]
