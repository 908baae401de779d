"""What a patch declares, and the probe that compares it with the torch at hand."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torchfix_fx.edits import Edits
from torchfix_fx.functions import layers, parameters_of


class Target(NamedTuple):
    """Something that a patch changes or relies on."""

    path: str  # "module:attribute" or "module:Class.attribute"
    parameters: str | None = None  # For a function, a pattern for its parameter names: "self, root(, x)?".
    since: str | None = None
    until: str | None = None  # The first release without it.

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]


class Patch(NamedTuple):
    """One fix. It is probed and applied once the modules of all its targets are imported."""

    name: str
    targets: list[Target]
    apply: Callable[[Edits], None]
    since: str | None = None
    until: str | None = None  # The first release that doesn't get it.
    requires: tuple[str, ...] = ()
    opt_in: bool = False
    out_of_range: str = "this torch doesn't have the fault"


class Release(NamedTuple):
    major: int
    minor: int
    nightly: bool  # Built on the way to this release, so it may still look like the one before.


@functools.cache
def parse_version(text: str) -> Release:
    numbers = re.match(r"v?(\d+)\.(\d+)(\.\d+(\+|$))?", text)
    if numbers is None:
        raise ValueError(f"can't read the torch version {text!r}")
    if numbers[3]:  # A plain release spares `import torch` the 9 ms that loading packaging takes.
        return Release(int(numbers[1]), int(numbers[2]), nightly=False)
    from packaging.version import InvalidVersion, Version

    try:
        version = Version(text)
    except InvalidVersion:  # A vendor's own scheme may stand for any commit near that release.
        return Release(int(numbers[1]), int(numbers[2]), nightly=True)
    return Release(version.major, version.minor, version.is_prerelease and version.micro == 0)


def covers(item: Patch | Target, version: Release) -> bool | None:
    """Whether a version is in the item's range. None: a nightly on the edge, which may be on either side."""

    def in_range(minor: int) -> bool:
        too_old = item.since is not None and (version.major, minor) < parse_version(f"{item.since}.0")[:2]
        return not too_old and (
            item.until is None or (version.major, minor) < parse_version(f"{item.until}.0")[:2]
        )

    answer = in_range(version.minor)
    return None if version.nightly and answer != in_range(version.minor - 1) else answer


def probe(patch: Patch, version: Release) -> None:
    """Raise LookupError unless every target has the shape that the patch was written for."""
    for target in patch.targets:
        expected = covers(target, version)
        if expected is False:
            continue
        try:
            value = resolve(target.path)
        except (AttributeError, KeyError):
            if expected is None:
                continue
            raise LookupError(f"{target.path} is missing") from None
        if target.parameters is not None:
            _probe_function(target, value)


def resolve(path: str) -> Any:
    module, _, attributes = path.partition(":")
    value: Any = sys.modules[module]
    for attribute in attributes.split("."):
        value = getattr(value, attribute)
    return value


def in_torch(dotted: str) -> Any:
    """The object that a name such as "torch.cuda.set_rng_state" or "_C._set_default_dtype" refers to."""
    return resolve("torch:" + dotted.removeprefix("torch."))


def _probe_function(target: Target, value: object) -> None:
    parent, _, name = target.path.rpartition(".")
    if ":" in parent and isinstance(owner := resolve(parent), type) and name not in vars(owner):
        raise LookupError(f"{target.path} is only inherited")
    trusted = (target.module.partition(".")[0], "torch", "torchfix_fx", "contextlib", "typing_extensions")
    for layer in layers(value):
        if type(layer) is not FunctionType:
            raise LookupError(f"{target.path} was already wrapped or replaced, by a {type(layer).__name__}")
        author = str(layer.__globals__.get("__name__"))  # __module__ is copied by functools.wraps.
        if author.partition(".")[0] not in trusted:
            raise LookupError(f"{target.path} was already wrapped or replaced, by {author}")
    found = parameters_of(layer)
    if found != target.parameters and not re.fullmatch(target.parameters or "", found):
        raise LookupError(f"{target.path} takes ({found}), not ({target.parameters})")
