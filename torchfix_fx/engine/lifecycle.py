"""Applies each wanted patch once its modules are imported, and reverts them.

Guarantees: a patch is applied whole or not at all, and never without those that it needs. That holds after a fault in
    the engine too, which stands down all that are still waiting. A fault in watching touches no fix.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from torchfix_fx import environment, events, hook
from torchfix_fx.editing import faults
from torchfix_fx.editing.declaration import Patch, Target, covers
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.probe import probe
from torchfix_fx.engine import hiding, selection, untested
from torchfix_fx.engine.selection import (
    APPLIED,
    DISABLED,
    FAILED,
    NOT_NEEDED,
    REVERTED,
    STOOD_DOWN,
    WAITING,
    State,
)
from torchfix_fx.errors import PatchError, StandDown
from torchfix_fx.isolation import frames, lock_order, threads
from torchfix_fx.log import warn_once
from torchfix_fx.patches import catalogue

RECORDING = "torchfix_fx.recording"  # A layer above this one, which is loaded only when asked for.

# No watched module is imported under this lock: the hook takes it while holding that module's own.
lock = lock_order.engine_lock
patches: dict[str, Patch] = {}
states: dict[str, State] = {}
applied: dict[str, Edits] = {}  # In the order of applying.
after_applying: list[Callable[[], object]] = []
_asked_for: set[str] = set()
_active = _allows_untested = False


def on_import() -> None:
    """Called by the hook whenever torch, or a module that a patch waits for, has been imported."""
    lock_order.check(lock_order.ENGINE)
    with lock, _surviving_faults():
        if not states:
            if os.environ.get("TORCHFIX_FX_REPORT") or environment.is_under_run():
                with faults.Contained(events.WATCHING):
                    import_module(f"{RECORDING}.session").start_from_environment()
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
        with _surviving_faults():
            if _active:
                _advance()
            else:
                _activate()
        now = {name: state_of(name) for name in states}
        failures = [
            f"{name}: {each.reason}" for name, each in now.items() if each.name in (STOOD_DOWN, FAILED)
        ]
        if strict and failures:
            raise PatchError(f"on torch {torch.__version__}, " + "; ".join(failures))


def turn_on(name: str) -> bool:
    """For a feature that needs an opt-in patch. Returns whether it is applied. Other threads may be at work."""
    if name not in applied:
        with lock, _surviving_faults():
            if _active and name not in _asked_for:
                _asked_for.add(name)
                wanted = selection.select(patches, str(torch.__version__), _asked_for)
                for needed in selection.with_needs([name], patches):
                    if states[needed].name == DISABLED:
                        states[needed] = wanted[needed]
                _advance()
    return name in applied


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


def state_of(name: str) -> State:
    failure = faults.failures.get(name)
    return State(FAILED, failure.reason) if failure and name in applied else states[name]


@contextmanager
def _surviving_faults() -> Iterator[None]:
    try:
        yield
    except PatchError:
        raise
    except Exception as error:
        if faults.is_interruption(error):
            raise
        stood_down = State(STOOD_DOWN, f"the engine failed with {faults.describe(error)}")
        if not patches:
            patches.update({patch.name: patch for patch in catalogue.PATCHES})
        for name in patches.keys() - applied.keys():
            if states.get(name, State(WAITING, "")).name == WAITING:
                states[name] = stood_down
        try:
            _turn_off_dependants()
            hiding.hide_from_dynamo()
        except Exception:
            _undo(list(applied), stood_down)
        warn_once(f"{stood_down.reason}. Some patches are off; see `torchfix-fx status`.")


def _activate() -> None:
    global _active, _allows_untested
    with _torch_at_rest("apply"):
        kept, known = {name: patches[name] for name in applied}, selection.known_patches()
        patches.clear()
        patches.update(known | kept)
        states.clear()
        states.update(selection.select(known, str(torch.__version__), _asked_for))
        states.update(dict.fromkeys(kept, State(APPLIED, "its probe passed")))
        _active, _allows_untested = not environment.switched_off(), selection.allows_untested()
        if _active or events.listeners:
            _advance()


@contextmanager
def _torch_at_rest(action: str) -> Iterator[None]:
    """Refuse while torch is at work, and make a compile that starts meanwhile wait."""
    compile_lock = threads.compile_lock()
    if environment.switched_off() and not applied:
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
    """Unpatched torch records no trace of another thread, so stacks are all that there is to go by."""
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
        with faults.Contained(events.WATCHING):
            _add_watchers()
    _turn_off_dependants()
    for rank, patch in enumerate(list(patches.values())):
        if states[patch.name].name == WAITING:
            states[patch.name] = _try(patch, rank)
            if states[patch.name].name == STOOD_DOWN:
                _turn_off_dependants()
    hiding.hide_from_dynamo()
    for action in after_applying:
        action()


def _turn_off_dependants() -> None:
    """Turn off, and take back, every patch that needs one that is off."""
    for name, patch in patches.items():
        for needed in selection.needs_of(patch):
            off = states[needed].name
            if off in (DISABLED, STOOD_DOWN) and states[name].name == WAITING:
                states[name] = State(off, f"depends on {needed} ({off})")
                return _turn_off_dependants()
            if off in (DISABLED, STOOD_DOWN) and name in applied and not _wrapped_by_others(name):
                applied.pop(name).undo()
                states[name] = State(off, f"depends on {needed} ({off})")
                return _turn_off_dependants()


def _undo(names: list[str], new_state: State) -> None:
    """A patch goes whole or not at all, so one that another library has built on stays, with what it needs."""
    wrapped = {name: target for name in names if (target := _wrapped_by_others(name))}
    staying = selection.with_needs(wrapped, patches)
    for name in reversed(names):
        if name in wrapped:
            states[name] = State(APPLIED, f"not reverted: another library has since wrapped {wrapped[name]}")
        elif name in staying:
            states[name] = State(APPLIED, f"not reverted: needed by {', '.join(wrapped)}")
        else:
            applied.pop(name).undo()
            states[name] = new_state


def _wrapped_by_others(name: str) -> str | None:
    return next((edit.target for edit in applied[name].made if not edit.is_intact()), None)


def _try(patch: Patch, rank: int) -> State:
    # An interruption can come between applying a patch and setting its state.
    if patch.name in applied:
        return State(APPLIED, "its probe passed")
    if patch.python and not patch.python():
        return State(NOT_NEEDED, "this Python doesn't have the fault")
    if untested.is_untested(untested.PYTHON) and not _allows_untested:
        untested.warn_of(untested.PYTHON)
        return State(STOOD_DOWN, "this Python is newer than any that the package was tested with")
    for required in patch.requires:
        if states[required].name == WAITING:
            return State(WAITING, f"depends on {required} (waiting)")
    if waiting := _wait_for([patch.after]):
        return waiting
    version, edits, package = str(torch.__version__), Edits(rank, patch.name), None
    try:
        if not _allows_untested and untested.needs_comparison(patch):
            package = untested.package_of(patch)
        code = load(patch)
        targets: list[Target] = code.TARGETS
        if waiting := _wait_for([target.module for target in targets if covers(target, version)]):
            return waiting
        if package:
            comparison = untested.Comparison(patch.name, package, getattr(code, "ONLY_LINES_WITH", {}))
            edits.check = comparison.check
        for value in probe(targets, version):
            edits.relies_on(value)
        code.apply(edits)
        if package:
            comparison.check_that_none_is_missing()
    except BaseException as error:
        edits.undo()
        if faults.is_interruption(error):
            raise
        return _stand_down(patch, str(error) if isinstance(error, StandDown) else repr(error), package)
    applied[patch.name] = edits
    return State(APPLIED, "its probe passed")


def load(patch: Patch) -> Any:
    """The patch's code: something with TARGETS, apply and perhaps EFFECTS and ONLY_LINES_WITH."""
    module = import_module(patch.module)
    return module.row(patch.name) if patch.table else module


def _wait_for(modules: list[str]) -> State | None:
    hook.watch(modules)
    missing = [module for module in modules if not hook.is_imported(module)]
    return State(WAITING, f"until {missing[0]} is imported") if missing else None


def _stand_down(patch: Patch, reason: str, untested_package: str | None) -> State:
    if untested_package:
        untested.warn_of(untested_package)
        return State(STOOD_DOWN, reason)
    if covers(patch, str(torch.__version__)) is None:  # A nightly from before the fault, or after its fix.
        return State(NOT_NEEDED, f"{selection.out_of_range(patch, str(torch.__version__)).reason} ({reason})")
    warn_once(
        f"patch {patch.name} was not applied to torch {torch.__version__}: {reason}. "
        f"Set TORCHFIX_FX_DISABLE={patch.name} to turn it off, or =1 to turn off all patches."
    )
    return State(STOOD_DOWN, reason)
