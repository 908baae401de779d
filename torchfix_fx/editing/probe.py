"""Compares what a patch relies on with the torch at hand."""

import re
import sys
from types import FunctionType
from typing import Any

from torchfix_fx.editing.declaration import Target, covers
from torchfix_fx.editing.functions import layers, parameters_of
from torchfix_fx.errors import StandDown

_DECORATOR_HOMES = ("torch", "torchfix_fx", "contextlib", "typing_extensions")


def probe(targets: list[Target], version: str) -> list[object]:
    """Return the targets' values, or raise StandDown unless each has the shape that the patch was written for."""
    values = []
    for target in targets:
        expected = covers(target, version)
        if expected is False:
            continue
        try:
            value = resolve(target.path)
        except (AttributeError, KeyError):
            if expected is None:
                continue
            raise StandDown(f"{target.path} is missing") from None
        if target.parameters is not None:
            _probe_function(target, value)
        values.append(value)
    return values


def resolve(path: str) -> Any:
    module, _, attributes = path.partition(":")
    value: Any = sys.modules[module]
    for attribute in attributes.split("."):
        value = getattr(value, attribute)
    return value


def in_torch(dotted: str) -> Any:
    """The object that a name such as "torch.cuda.set_rng_state" refers to."""
    return resolve("torch:" + dotted.removeprefix("torch."))


def _probe_function(target: Target, value: object) -> None:
    parent, _, name = target.path.rpartition(".")
    if ":" in parent and isinstance(owner := resolve(parent), type) and name not in vars(owner):
        raise StandDown(f"{target.path} is only inherited")
    trusted = (target.module.partition(".")[0], *_DECORATOR_HOMES)
    for layer in layers(value):
        if type(layer) is not FunctionType:
            raise StandDown(f"{target.path} was already wrapped or replaced, by a {type(layer).__name__}")
        author = str(layer.__globals__.get("__name__"))  # __module__ is copied by functools.wraps.
        if author.partition(".")[0] not in trusted:
            raise StandDown(f"{target.path} was already wrapped or replaced, by {author}")
    found = parameters_of(layer)
    if found != target.parameters and not re.fullmatch(target.parameters or "", found):
        raise StandDown(f"{target.path} takes ({found}), not ({target.parameters})")
