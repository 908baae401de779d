"""Tells overlaps.py of each use of a patch, from the mechanisms that patches are built from. It edits none of torch."""

from __future__ import annotations

from functools import partial
from types import FunctionType, NoneType
from typing import Any

from torchfix_fx import events
from torchfix_fx.editing import Edits, HookRun, Target, faults
from torchfix_fx.editing.declaration import Matters
from torchfix_fx.editing.edits import SET
from torchfix_fx.engine import lifecycle, selection
from torchfix_fx.isolation import blocks, dispatchers
from torchfix_fx.isolation.overrides import Overrides
from torchfix_fx.native import ThreadLocal
from torchfix_fx.recording import overlaps

NAME = "watch-overlaps"
IMMUTABLE = (NoneType, bool, int, str, FunctionType)
QUIET_READS = 100  # After so many reads of values that nobody has changed, reads run no Python again.


def _use(patch: str) -> overlaps.Hold | None:
    if patch in overlaps.not_counted:
        return None
    try:
        return overlaps.use(patch)
    except Exception as error:
        if not faults.contain(NAME, error):
            raise
        return None


def _follow_hooks(edits: Edits) -> None:
    stock_enter, stock_exit = HookRun.__enter__, HookRun.__exit__

    def enter(run: HookRun) -> HookRun:
        work = run.patch and _use(run.patch)
        stock_enter(run)
        run.work = work
        return run

    def leave(run: HookRun, *error: Any) -> None:
        try:
            stock_exit(run, *error)
        finally:
            run.work = error = None  # type: ignore[assignment]  # An exception leads to this frame.

    _set_ours(edits, HookRun, "__enter__", enter)
    _set_ours(edits, HookRun, "__exit__", leave)


def _follow_overrides(edits: Edits) -> None:
    """Such a block may outlast the call that begins it, and the work lasts with it."""
    stock_begin, stock_end = Overrides.begin, Overrides.end

    def begin(block: Overrides) -> None:
        vars(block).setdefault("work", overlaps.work())
        stock_begin(block)

    def end(block: Overrides) -> None:
        stock_end(block)
        vars(block).pop("work", None)

    _set_ours(edits, Overrides, "begin", begin)
    _set_ours(edits, Overrides, "end", end)


def _set_ours(edits: Edits, owner: object, name: str, value: object) -> None:
    """`status --edits` doesn't list a change to the package's own objects."""
    edits.note("", SET, partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, value)


def _follow_values(edits: Edits, patch: str, kind: Any) -> None:
    """`kind` is the class of a thread's own values of some globals."""
    idle, stock_write, changed = vars(kind()), kind.__setattr__, set[tuple[int, str]]()
    containers = {name for name, value in idle.items() if type(value) not in IMMUTABLE}
    quiet_reads = 0

    def read(values: object, name: str) -> object:
        nonlocal quiet_reads
        if name in containers:  # It may be about to change in place.
            _use(patch)
        elif name in idle:
            overlaps.meet(patch)
            quiet_reads += not (changed or containers)
            if quiet_reads >= QUIET_READS:
                kind.__getattribute__ = object.__getattribute__
        return object.__getattribute__(values, name)

    def write(values: object, name: str, value: object) -> None:
        nonlocal quiet_reads
        state, key = object.__getattribute__(values, "__dict__"), (id(values), name)
        if name in containers:
            _use(patch)
        elif value is not idle.get(name):
            changed.add(key)
            state[f"{name} hold"], quiet_reads = overlaps.take(patch), 0
            if kind.__getattribute__ is not read:
                kind.__getattribute__ = read
        stock_write(values, name, value)
        if value is idle.get(name):
            changed.discard(key)
            state.pop(f"{name} hold", None)
        overlaps.meet(patch)

    _set_ours(edits, kind, "__getattribute__", read)
    _set_ours(edits, kind, "__setattr__", write)


class _Follower:
    """Follows each patch from when it is applied."""

    def __init__(self, edits: Edits) -> None:
        self.edits, self.followed = edits, dict[str, Edits]()
        self.patch_of: dict[int, str] = {}  # For each object that is another on each thread.
        self.with_dispatchers: set[str] = set()

    def catch_up(self) -> None:
        for name, applied in lifecycle.applied.items():
            patch = lifecycle.patches[name]
            if self.followed.get(name) is applied:
                continue
            self.followed[name] = applied
            matters = Matters.ONLY_TO_OTHERS if patch.subject == "watchers" else patch.matters
            overlaps.follow(name, matters)
            if matters is Matters.ONLY_TO_OTHERS:
                continue
            if "dynamo-sees-originals" in selection.needs_of(patch):
                self.with_dispatchers = self.with_dispatchers | {name}
            for holder in applied.relocated_to:
                _follow_values(self.edits, name, type(holder.values))
            for holder in applied.placed:
                if isinstance(holder, ThreadLocal):
                    self._follow_local(name, holder)

    def _follow_local(self, patch: str, holder: object) -> None:
        def read(local: object, name: str) -> object:
            if user := self.patch_of.get(id(local)):
                _use(user)
            return ThreadLocal.__getattribute__(local, name)  # type: ignore[arg-type]

        self.patch_of[id(holder)] = patch
        _set_ours(self.edits, type(holder), "__getattribute__", read)

    def pass_dispatcher(self, slot: dispatchers.Slot, instance: object) -> None:
        for patch in self.with_dispatchers:
            overlaps.meet(patch)


def apply(edits: Edits) -> None:
    follower = _Follower(edits)
    _follow_hooks(edits)
    _follow_overrides(edits)
    _set_ours(edits, events, "on_use", _use)
    edits.register(dispatchers.lenders, follower.pass_dispatcher, first=True)
    edits.register(blocks.also_handed_over, overlaps.note_threads)
    edits.register(lifecycle.after_applying, follower.catch_up)


TARGETS: list[Target] = []
