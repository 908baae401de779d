"""What a patch declares, and which torch releases that covers."""

import functools
import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple


class Range(NamedTuple):
    since: str | None
    until: str | None


class Matters(Enum):
    """When a run shows that it needs a patch. recording/overlaps.py does the counting."""

    ON_OVERLAP = auto()  # Two threads use it at once.
    # It is used, in a process that has threads. The other party may run none of its code.
    WITH_THREADS = auto()
    ONLY_TO_OTHERS = auto()  # It comes with the patches that need it.


class Patch(NamedTuple):
    """A line of the catalogue: all that is needed to know whether, and when, to load a patch's code."""

    name: str
    subject: str
    after: str  # The module whose import makes it relevant.
    since: str | None = None
    until: str | None = None  # The first release that doesn't get it.
    requires: Sequence[str] = ()  # These are applied first.
    completed_by: Sequence[str] = ()  # These may come later, but this one is not safe if they are off.
    opt_in: bool = False
    fault: Range | None = None  # The releases that have the fault, if the patch doesn't cover them all.
    python: Callable[[], bool] | None = None  # Whether the running Python has the fault, if only some do.
    table: str | None = None  # The module whose `row(name)` gives its code, if it has no file of its own.
    matters: Matters = Matters.ON_OVERLAP
    package: str = "torchfix_fx.patches"

    @property
    def module(self) -> str:
        return f"{self.package}.{self.table or self.subject + '.' + self.name.replace('-', '_')}"


class Target(NamedTuple):
    """Something that a patch relies on. The probe checks it before anything is changed."""

    path: str  # "module:attribute" or "module:Class.attribute"
    parameters: str | None = None  # For a function, a pattern for its parameter names: "self, root(, x)?".
    since: str | None = None
    until: str | None = None  # The first release without it.
    idle: Callable[[Any], object] | None = None  # For a global that becomes per thread; see thread_values.py.

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]


@functools.cache
def parse_version(text: str) -> tuple[tuple[int, int], bool]:
    """A version's release, and whether it is a nightly, which may still look like the release before."""
    numbers = re.match(r"v?(\d+)\.(\d+)(\.\d+(\+|$))?", text)
    if numbers is None:
        raise ValueError(f"can't read the version {text!r}")
    release = (int(numbers[1]), int(numbers[2]))
    if numbers[3]:  # A plain release spares `import torch` the 9 ms that loading packaging takes.
        return release, False
    from packaging.version import InvalidVersion, Version

    try:
        version = Version(text)
    except InvalidVersion:  # A vendor's own scheme may stand for any commit near that release.
        return release, True
    return release, version.is_prerelease and version.micro == 0


def covers(item: Patch | Target | Range, version: str) -> bool | None:
    """Whether a version is in the item's range. None: a nightly on the edge, which may be on either side."""

    def in_range(release: tuple[int, int]) -> bool:
        too_old = item.since is not None and release < parse_version(f"{item.since}.0")[0]
        too_new = item.until is not None and release >= parse_version(f"{item.until}.0")[0]
        return not too_old and not too_new

    (major, minor), nightly = parse_version(version)
    answer = in_range((major, minor))
    return None if nightly and answer != in_range((major, minor - 1)) else answer
