"""Decides which patches apply, applies and reverts them, and knows each one's state."""

from __future__ import annotations

import platform
import sys
from typing import Any

import torch

from torchfix_fx import PatchError, __version__, hook, settings, threads
from torchfix_fx.edits import Edits
from torchfix_fx.functions import code_tree, functions_in
from torchfix_fx.guards import guard_patch
from torchfix_fx.log import warn_once
from torchfix_fx.patch import Patch, Release, covers, parse_version, probe
from torchfix_fx.patches import PATCHES

OLDEST = (2, 5)
APPLIED, WAITING, NOT_NEEDED = "applied", "waiting", "not-needed"
DISABLED, STOOD_DOWN, REVERTED = "disabled", "stood-down", "reverted"

# No watched module is imported under this lock: the hook takes it while holding that module's own.
_lock = threads.new_lock()
_patches: dict[str, Patch] = {}
_states: dict[str, tuple[str, str]] = {}
_applied: list[Edits] = []
_hidden_modules: set[str] = set()


def on_import() -> None:
    """Called by the hook whenever torch, or a module that a patch waits for, has been imported."""
    with _lock:
        if not _states:
            if (tracer := threads.tracing_thread()) is not None:
                _set_all(WAITING, f"{tracer} was tracing at activation; call torchfix_fx.apply()")
                warn_once(f"not active, because {tracer} is tracing. Call torchfix_fx.apply() after it.")
                return
            _select()
        _advance()


def apply(strict: bool) -> dict[str, Any]:
    with _lock:
        if not _patches:
            _refuse_while_tracing("apply")
            _select()
        _advance()
        failures = [f"{name}: {reason}" for name, (state, reason) in _states.items() if state == STOOD_DOWN]
        if strict and failures:
            raise PatchError(f"on torch {torch.__version__}, " + "; ".join(failures))
        return status()


def revert() -> dict[str, Any]:
    with _lock:
        if _applied:
            _refuse_while_tracing("revert")
        while _applied:
            _applied.pop().undo()
        _patches.clear()
        for name, (state, _) in _states.items():
            if state in (APPLIED, WAITING):
                _states[name] = (REVERTED, "torchfix_fx.revert() was called")
        return status()


def status() -> dict[str, Any]:
    with _lock:
        if not _states and hook.switched_off():
            _select()
        return {
            "version": __version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "enabled": not hook.switched_off(),
            "patches": [
                {"name": name, "state": state, "reason": why} for name, (state, why) in _states.items()
            ],
        }


def _refuse_while_tracing(action: str) -> None:
    if (tracer := threads.tracing_thread()) is not None:
        raise PatchError(f"can't {action} the patches while a trace or compile is under way on {tracer}")


def _set_all(state: str, reason: str) -> None:
    _states.clear()
    _states.update({patch.name: (state, reason) for patch in PATCHES})


def _select() -> None:
    """Read the settings and the version, and start watching for the modules that are left to patch."""
    if hook.switched_off():
        return _set_all(DISABLED, "TORCHFIX_FX_DISABLE turns everything off")
    _states.clear()
    _patches.update(
        {patch.name: patch for patch in (*PATCHES, *map(guard_patch, settings.guarded_getters()))}
    )
    disabled = settings.patch_names("TORCHFIX_FX_DISABLE", _patches)
    enabled = settings.patch_names("TORCHFIX_FX_ENABLE", _patches)
    for name, patch in _patches.items():
        if name in disabled:
            _states[name] = (DISABLED, "named in TORCHFIX_FX_DISABLE")
        elif _version()[:2] < OLDEST:
            _states[name] = (NOT_NEEDED, "this torch is older than any that the package supports")
        elif covers(patch, _version()) is False:
            _states[name] = (NOT_NEEDED, patch.out_of_range)
        elif patch.opt_in and name not in enabled:
            _states[name] = (DISABLED, f"opt-in: set TORCHFIX_FX_ENABLE={name}")
        else:
            _states[name] = (WAITING, "")
            hook.watch(_modules_of(patch))
    hook.watch(["torch._dynamo.eval_frame"])


def _version() -> Release:
    return parse_version(str(torch.__version__))


def _modules_of(patch: Patch) -> list[str]:
    version = _version()
    return [target.module for target in patch.targets if covers(target, version)]


def _advance() -> None:
    if _patches and hook.is_imported("torch._dynamo.eval_frame"):
        _hide_from_dynamo()
    for name, patch in _patches.items():
        if _states[name][0] == WAITING:
            _states[name] = _blocker(patch) or _try(patch)


def _blocker(patch: Patch) -> tuple[str, str] | None:
    for required in patch.requires:
        state = _states[required][0]
        if state not in (APPLIED, NOT_NEEDED):
            return state, f"depends on {required} ({state})"
    missing = [module for module in _modules_of(patch) if not hook.is_imported(module)]
    return (WAITING, f"until {missing[0]} is imported") if missing else None


def _try(patch: Patch) -> tuple[str, str]:
    version, edits = _version(), Edits()
    try:
        probe(patch, version)
        patch.apply(edits)
    except BaseException as error:
        edits.undo()
        if not isinstance(error, Exception):
            raise
        reason = str(error) if type(error) is LookupError else repr(error)
        if covers(patch, version) is None:  # A nightly from before the fault, or after its fix.
            return NOT_NEEDED, f"{patch.out_of_range} ({reason})"
        warn_once(
            f"patch {patch.name} was not applied to torch {torch.__version__}: {reason}. "
            f"Set TORCHFIX_FX_DISABLE={patch.name} to turn it off, or =1 to turn off all patches."
        )
        return STOOD_DOWN, reason
    _applied.append(edits)
    return APPLIED, "its probe passed"


def _hide_from_dynamo() -> None:
    """Our wrappers run inside compiled regions, where Dynamo would try to compile them as user code."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torchfix_fx.") and name not in _hidden_modules:
            _hidden_modules.add(name)
            if name.split(".")[1] not in ("flex", "scenarios", "check"):
                for function in functions_in(module):
                    for code in code_tree(function.__code__):
                        sys.modules["torch._dynamo.eval_frame"].skip_code(code)
