"""What a patch declares, and the probe that compares it with the torch at hand."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from packaging.version import InvalidVersion, Version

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
    since: str = "2.5"
    until: str | None = None  # The first release that doesn't get it.
    requires: tuple[str, ...] = ()
    opt_in: bool = False
    out_of_range: str = "this torch doesn't have the fault"


def parse_version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:  # A vendor's own scheme may stand for any commit near that release.
        release = re.match(r"\d+\.\d+", text)
        if release is None:
            raise
        return Version(f"{release[0]}.dev0")


def covers(item: Patch | Target, version: Version) -> bool | None:
    """Whether a version is in the item's range. None: a nightly on the edge, which may be on either side."""

    def in_range(minor: int) -> bool:
        release = Version(f"{version.major}.{minor}")
        too_old = item.since is not None and release < Version(item.since)
        return not too_old and (item.until is None or release < Version(item.until))

    answer = in_range(version.minor)
    if version.is_prerelease and version.micro == 0 and version.minor > 0:
        return answer if answer == in_range(version.minor - 1) else None
    return answer


def probe(patch: Patch, version: Version) -> None:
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
    trusted = (target.module.partition(".")[0], "torch", "torchfix_fx", "contextlib", "typing_extensions")
    for layer in layers(value):
        if type(layer) is not FunctionType:
            raise LookupError(f"{target.path} was already wrapped or replaced, by a {type(layer).__name__}")
        author = str(layer.__globals__.get("__name__"))  # __module__ is copied by functools.wraps.
        if author.partition(".")[0] not in trusted:
            raise LookupError(f"{target.path} was already wrapped or replaced, by {author}")
    found = parameters_of(layer)
    if not re.fullmatch(target.parameters or "", found):
        raise LookupError(f"{target.path} takes ({found}), not ({target.parameters})")
