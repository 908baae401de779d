"""Decides, from the settings and the torch version, which patches are wanted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torchfix_fx import environment, settings
from torchfix_fx.editing.declaration import Patch, covers, parse_version
from torchfix_fx.log import warn_once
from torchfix_fx.patches import catalogue

OLDEST = (2, 5)
APPLIED, WAITING, NOT_NEEDED = "applied", "waiting", "not-needed"
DISABLED, STOOD_DOWN, REVERTED = "disabled", "stood-down", "reverted"
FAILED = "failed"  # It is applied, and has had a fault.


class State(NamedTuple):
    name: str
    reason: str


def known_patches() -> dict[str, Patch]:
    guards = [] if environment.switched_off() else map(catalogue.guard_for, settings.guarded_getters())
    return {patch.name: patch for patch in (*catalogue.PATCHES, *guards)}


def select(patches: dict[str, Patch], version: str, asked_for: Iterable[str] = ()) -> dict[str, State]:
    """Each patch's first state. The program has `asked_for` some by calling a feature that needs them."""
    if environment.switched_off():
        return dict.fromkeys(patches, State(DISABLED, "TORCHFIX_FX_DISABLE turns everything off"))
    disabled = settings.patch_names("TORCHFIX_FX_DISABLE", _meanings(patches, with_opt_ins=True))
    enabled = settings.patch_names(
        "TORCHFIX_FX_ENABLE", {"untested": [], **catalogue.GROUPS, **{name: [name] for name in patches}}
    )
    enabled.update(asked_for)
    only = settings.patch_names("TORCHFIX_FX_ONLY", _meanings(patches, with_opt_ins=False))
    guards = {name for name in patches if name.startswith("guard:")}  # The user has asked for each by name.
    is_trimmed = only or settings.has("TORCHFIX_FX_ONLY", "none")
    allowed = with_needs(only | enabled | guards, patches) if is_trimmed else patches.keys()
    opted_in = with_needs(enabled | only, patches)

    def first_state(patch: Patch) -> State:
        if patch.name in disabled:
            return State(DISABLED, "named in TORCHFIX_FX_DISABLE")
        if parse_version(version)[0] < OLDEST:
            return State(NOT_NEEDED, "this torch is older than any that the package supports")
        if covers(patch, version) is False:
            if patch.opt_in and patch.name in enabled - set(asked_for) and patch.until is None:
                warn_once(f"{patch.name} needs torch {patch.since} or later, and does nothing here.")
            return out_of_range(patch, version)
        if patch.name not in allowed:
            return State(DISABLED, "not in TORCHFIX_FX_ONLY")
        if patch.opt_in and patch.name not in opted_in:
            return State(DISABLED, f"opt-in: set TORCHFIX_FX_ENABLE={_group_or_name(patch)}")
        return State(WAITING, "")

    return {name: first_state(patch) for name, patch in patches.items()}


def _group_or_name(patch: Patch) -> str:
    return next((group for group, members in catalogue.GROUPS.items() if patch.name in members), patch.name)


def allows_untested() -> bool:
    return settings.has("TORCHFIX_FX_ENABLE", "untested")


def is_uncovered(patch: Patch, version: str) -> bool:
    """Whether this torch has the fault, and doesn't get the patch."""
    return patch.fault is not None and not covers(patch, version) and bool(covers(patch.fault, version))


def out_of_range(patch: Patch, version: str) -> State:
    if is_uncovered(patch, version):
        return State(
            NOT_NEEDED, "this torch has the fault, but the patch doesn't cover it; see docs/limits.md"
        )
    return State(NOT_NEEDED, "this torch doesn't have the fault")


def needs_of(patch: Patch) -> tuple[str, ...]:
    return (*patch.requires, *patch.completed_by)


def with_needs(names: Iterable[str], patches: dict[str, Patch]) -> set[str]:
    """These patches, and all that they need."""
    found, todo = set[str](), list(names)
    while todo:
        if (name := todo.pop()) not in found:
            found.add(name)
            todo += needs_of(patches[name])
    return found


def _meanings(patches: dict[str, Patch], with_opt_ins: bool) -> dict[str, list[str]]:
    """What each name stands for. A subject can turn its opt-in patches off, but not on."""
    meanings = {name: list(members) for name, members in {"core": catalogue.CORE, **catalogue.GROUPS}.items()}
    for patch in patches.values():
        if with_opt_ins or not patch.opt_in:
            meanings.setdefault(patch.subject, []).append(patch.name)
    return meanings | {name: [name] for name in patches}
