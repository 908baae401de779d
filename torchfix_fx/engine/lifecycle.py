"""Applies each wanted patch once its modules are imported, and reverts them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from torchfix_fx import events, hook
from torchfix_fx.editing.declaration import Patch, Target, covers
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.probe import probe
from torchfix_fx.engine import hiding, selection
from torchfix_fx.engine.selection import APPLIED, DISABLED, NOT_NEEDED, REVERTED, STOOD_DOWN, WAITING, State
from torchfix_fx.errors import PatchError, StandDown
from torchfix_fx.isolation import forks, frames, threads
from torchfix_fx.log import warn_once

RECORDING = "torchfix_fx.recording"  # A layer above this one, which is loaded only when asked for.

# No watched module is imported under this lock: the hook takes it while holding that module's own.
lock = forks.new_lock()
patches: dict[str, Patch] = {}
states: dict[str, State] = {}
applied: dict[str, Edits] = {}  # In the order of applying.
_active = False


def on_import() -> None:
    """Called by the hook whenever torch, or a module that a patch waits for, has been imported."""
    with lock:
        if not states:
            if os.environ.get("TORCHFIX_FX_REPORT", "").strip() and not hook.switched_off():
                import_module(f"{RECORDING}.session").start_from_setting()
            try:
                _activate()
            except PatchError as error:
                patches.update(selection.known_patches())
                states.update(dict.fromkeys(patches, State(WAITING, f"{error}; call torchfix_fx.apply()")))
                warn_once(f"not active: {error}. Call torchfix_fx.apply() after it.")
        elif _active or applied or events.listeners:
            _advance()


def apply(strict: bool) -> None:
    with lock:
        if _active:
            _advance()
        else:
            _activate()
        failures = [f"{name}: {state.reason}" for name, state in states.items() if state.name == STOOD_DOWN]
        if strict and failures:
            raise PatchError(f"on torch {torch.__version__}, " + "; ".join(failures))


def revert() -> None:
    global _active
    with lock:
        if applied:
            with _torch_at_rest("revert"):
                _undo(list(applied), State(REVERTED, "torchfix_fx.revert() was called"))
        still_needed = selection.with_needs(applied, patches)
        for name, state in states.items():
            if state.name == WAITING and name not in still_needed:
                states[name] = State(REVERTED, "torchfix_fx.revert() was called")
        _active = False


def _activate() -> None:
    global _active
    with _torch_at_rest("apply"):
        kept, known = {name: patches[name] for name in applied}, selection.known_patches()
        patches.clear()
        patches.update(known | kept)
        states.clear()
        states.update(selection.select(known, str(torch.__version__)))
        states.update(dict.fromkeys(kept, State(APPLIED, "its probe passed")))
        _active = not hook.switched_off()
        if _active or events.listeners:
            _advance()


@contextmanager
def _torch_at_rest(action: str) -> Iterator[None]:
    """Refuse while torch is at work, and make a compile that starts meanwhile wait."""
    compile_lock = threads.compile_lock()
    if hook.switched_off() and not applied:
        yield
    elif not compile_lock.acquire(blocking=False):
        _refuse_while_tracing(action)
        raise PatchError(f"can't {action} the patches while a compile is under way")
    else:
        try:
            _refuse_while_tracing(action)
            yield
        finally:
            compile_lock.release()


def _refuse_while_tracing(action: str) -> None:
    if (tracer := frames.tracing_thread()) is not None:
        raise PatchError(f"can't {action} the patches while a trace or compile is under way on {tracer}")


def _add_watchers() -> None:
    """Watching is done by patches too. What they need changes nothing, so it is on even with the fixes off."""
    watchers = {patch.name: patch for patch in import_module(f"{RECORDING}.catalogue").WATCHERS}
    if not watchers.keys() <= patches.keys():
        patches.update(watchers)
        for name in selection.with_needs(watchers, patches):
            if name not in states or states[name].name in (DISABLED, REVERTED):
                states[name] = State(WAITING, "")


def _advance() -> None:
    hook.watch([hiding.DYNAMO])
    if events.listeners:
        _add_watchers()
    _follow_needs()
    for rank, patch in enumerate(list(patches.values())):
        if states[patch.name].name == WAITING:
            states[patch.name] = _try(patch, rank)
            if states[patch.name].name == STOOD_DOWN:
                _follow_needs()
    hiding.hide_from_dynamo()


def _follow_needs() -> None:
    """Turn off, and take back, every patch that needs one that is off."""
    for name, patch in patches.items():
        for needed in selection.needs_of(patch):
            off = states[needed].name
            if off in (DISABLED, STOOD_DOWN) and states[name].name == WAITING:
                states[name] = State(off, f"depends on {needed} ({off})")
                return _follow_needs()
            if off in (DISABLED, STOOD_DOWN) and name in applied and not _buried(name):
                applied.pop(name).undo()
                states[name] = State(off, f"depends on {needed} ({off})")
                return _follow_needs()


def _undo(names: list[str], new_state: State) -> None:
    """A patch goes whole or not at all, so one that another library has built on stays, with what it needs."""
    buried = {name: target for name in names if (target := _buried(name))}
    staying = selection.with_needs(buried, patches)
    for name in reversed(names):
        if name in buried:
            states[name] = State(APPLIED, f"not reverted: another library has since wrapped {buried[name]}")
        elif name in staying:
            states[name] = State(APPLIED, f"not reverted: needed by {', '.join(buried)}")
        else:
            applied.pop(name).undo()
            states[name] = new_state


def _buried(name: str) -> str | None:
    return next((edit.target for edit in applied[name].made if not edit.is_intact()), None)


def _try(patch: Patch, rank: int) -> State:
    for required in patch.requires:
        if states[required].name == WAITING:
            return State(WAITING, f"depends on {required} (waiting)")
    if waiting := _wait_for([patch.loads_after]):
        return waiting
    version, edits = str(torch.__version__), Edits(rank, only_watches=patch.package == RECORDING)
    try:
        code = load(patch)
        targets: list[Target] = code.TARGETS
        if waiting := _wait_for([target.module for target in targets if covers(target, version)]):
            return waiting
        probe(targets, version)
        code.apply(edits)
    except BaseException as error:
        edits.undo()
        if not isinstance(error, Exception):
            raise
        return _stand_down(patch, str(error) if isinstance(error, StandDown) else repr(error))
    applied[patch.name] = edits
    return State(APPLIED, "its probe passed")


def load(patch: Patch) -> Any:
    """The patch's code: something with TARGETS, apply and perhaps EFFECTS."""
    module = import_module(patch.module)
    argument = patch.name.partition(":")[2]
    return module.configured(argument) if argument else module


def _wait_for(modules: list[str]) -> State | None:
    hook.watch(modules)
    missing = [module for module in modules if not hook.is_imported(module)]
    return State(WAITING, f"until {missing[0]} is imported") if missing else None


def _stand_down(patch: Patch, reason: str) -> State:
    if covers(patch, str(torch.__version__)) is None:  # A nightly from before the fault, or after its fix.
        return State(NOT_NEEDED, f"{selection.out_of_range(patch, str(torch.__version__)).reason} ({reason})")
    warn_once(
        f"patch {patch.name} was not applied to torch {torch.__version__}: {reason}. "
        f"Set TORCHFIX_FX_DISABLE={patch.name} to turn it off, or =1 to turn off all patches."
    )
    return State(STOOD_DOWN, reason)
