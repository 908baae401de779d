"""Tells each patch's state, and what the applied ones have changed."""

from __future__ import annotations

import platform
import sys
import sysconfig
from typing import Any

import torch

from torchfix_fx import environment, hook, settings
from torchfix_fx.engine import lifecycle, untested
from torchfix_fx.engine.selection import NOT_NEEDED, is_uncovered
from torchfix_fx.isolation import gil
from torchfix_fx.patches.fingerprints import TESTED

PACKAGE = "(package)"
# What the package does whichever patches are on.
EFFECTS = [
    "Gives importlib's ModuleSpec a descriptor for `_initializing`, to hear when a module has been imported.",
    "Keeps one finder on sys.meta_path, which finds nothing. Once a program looks up torch by itself, it gives "
    "importlib's file loaders a descriptor for `exec_module`, to hear when the program runs torch by hand.",
    "Registers fork handlers, which wait for a patch that is being applied, and free the package's locks in a child.",
    "Registers one atexit handler, whose gc callback frees those that a stopped daemon thread held.",
    "Before Python 3.12, raises the garbage collector's threshold while it parses a function or reads threads' stacks.",
    "Marks its own code, and the code that it recompiles, as not to be compiled by Dynamo.",
]


def status() -> dict[str, Any]:
    with lifecycle.lock:
        if not lifecycle.states and environment.switched_off():
            lifecycle.apply(strict=False)
        return {
            "version": sys.modules["torchfix_fx"].__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "gil": _gil(),
            # With no states, it was off when Python started, and nothing has activated it since.
            "enabled": bool(lifecycle.states) and not environment.switched_off(),
            "patches": [_row(name) for name in lifecycle.patches],
            "untested": {
                package: untested.version_of(package)
                for package in TESTED
                if (package == untested.PYTHON or hook.is_imported(package)) and untested.is_untested(package)
            },
            "ignored_settings": {variable: names for variable, names in settings.ignored.items() if names},
        }


def _gil() -> str:
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "on"
    return "re-enabled" if gil.is_on() else "off"


def _row(name: str) -> dict[str, object]:
    patch, state = lifecycle.patches[name], lifecycle.state_of(name)
    return {
        "name": name,
        "state": state.name,
        "reason": state.reason,
        "subject": patch.subject,
        "uncovered": state.name == NOT_NEEDED and is_uncovered(patch, str(torch.__version__)),
    }


def edits() -> list[dict[str, str]]:
    """Every object that is changed now, from the records that undo it."""
    with lifecycle.lock:
        found = {
            (name, edit.target, edit.how) for name, made in lifecycle.applied.items() for edit in made.made
        }
        order = list(lifecycle.patches)
    listed = sorted((each for each in found if each[1]), key=lambda each: (order.index(each[0]), each))
    return [{"patch": patch, "target": target, "how": how} for patch, target, how in listed]


def effects() -> list[dict[str, str]]:
    """What the applied patches declare that they do to the process, or change only for a while."""
    with lifecycle.lock:
        declared = {
            name: getattr(lifecycle.load(lifecycle.patches[name]), "EFFECTS", [])
            for name in lifecycle.applied
        }
    everything = declared if environment.switched_off() else {PACKAGE: EFFECTS, **declared}
    return [{"patch": name, "effect": effect} for name, listed in everything.items() for effect in listed]
