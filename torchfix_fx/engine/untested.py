"""Decides what may be patched in a release of torch, of a library or of Python that is newer than those tested.

A probe checks names, but a patch depends on bodies. So there, each function that a patch edits or has as a target must
have the fingerprint that it had in the newest tested release.
"""

from __future__ import annotations

import platform
import sys
from collections.abc import Collection, Mapping
from types import FunctionType

from torchfix_fx.editing.declaration import Patch, parse_version
from torchfix_fx.errors import StandDown
from torchfix_fx.log import warn_once
from torchfix_fx.patches.fingerprints import FINGERPRINTS, TESTED

PYTHON = "Python"


def version_of(package: str) -> str:
    if package == PYTHON:
        return platform.python_version()
    return str(getattr(sys.modules[package], "__version__", ""))


def is_untested(package: str) -> bool:
    """Patch releases, and vendors' builds of a tested release, count as tested. So does a stub with no version."""
    try:
        release = sys.version_info[:2] if package == PYTHON else parse_version(version_of(package))[0]
    except ValueError:
        return False
    return release > parse_version(f"{TESTED[package]}.0")[0]


def package_of(patch: Patch) -> str:
    """The package whose functions it has fingerprints of."""
    return patch.after.partition(".")[0] if patch.subject == "libraries" else "torch"


def needs_comparison(patch: Patch) -> bool:
    """A guard doesn't, since the user has named its getter."""
    return not patch.name.startswith("guard:") and is_untested(package_of(patch))


def warn_of(package: str) -> None:
    """Patches stand down one by one, as their modules are imported, so the one warning can't list them."""
    what = (
        "No patch is applied"
        if package == PYTHON
        else "The patches for code that has changed are not applied"
    )
    warn_once(
        f"{package} {version_of(package)} is newer than {TESTED[package]}, the newest that this package was tested "
        f"with. {what}; see `torchfix-fx status`. Upgrade torchfix-fx, or set TORCHFIX_FX_ENABLE=untested "
        "to apply each patch that passes its probe."
    )


class Comparison:
    """Holds one patch's functions, from one package, against their fingerprints."""

    def __init__(self, patch: str, package: str, only_lines_with: Mapping[str, Collection[str]]) -> None:
        self.package, self.only_lines_with = package, only_lines_with
        self.expected, self.seen = set(FINGERPRINTS[patch]), set[str]()

    def check(self, function: FunctionType) -> None:
        from torchfix_fx.editing import fingerprint  # On a tested release it is never loaded.

        if fingerprint.is_from(self.package, function):
            name, essence = (
                fingerprint.name_of(function),
                fingerprint.essence_of(function, self.only_lines_with),
            )
            self.seen.add(entry := f"{name} {fingerprint.digest(essence)}")
            if entry not in self.expected:
                raise StandDown(f"{name} has changed since {self.package} {TESTED[self.package]}")

    def check_that_none_is_missing(self) -> None:
        if missing := sorted(self.expected - self.seen):
            name = missing[0].partition(" ")[0]
            raise StandDown(f"{name} has gone or changed since {self.package} {TESTED[self.package]}")
