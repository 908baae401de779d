"""Lets threads start importing Dynamo and Inductor at the same time, from any end.

Symptom: an ImportError or AttributeError about a partially initialized module, which lasts for good.
Cause: those packages import each other. Python locks each module by itself, and breaks the resulting
    deadlock by handing one thread a half-run module.
Upstream: no report known.
Remove: when those packages no longer import each other in cycles.

Only one thread at a time runs the modules of those packages, so they run in the same order as in a program with one
thread. That wait could itself deadlock, since the waiter may already hold Python's lock for the very module that the
running thread needs next. In that case the waiter runs that module on the other's behalf. The other stands still
meanwhile, and lends the waiter the module locks that it holds.

Python locks a submodule before it imports the parent, so a thread that waits for the parent lends that lock too.
Python 3.15 locks the parents first, and keeps them locked after they have run. A thread that needs only a parent
would then seem to need the submodule, so for these packages importlib is made to lock as in Python 3.14. On earlier
Pythons, no function of importlib is replaced.

Locks: IMPORTS, from the start of a thread's first such module to its end, and the mutex for the loans.
"""

import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from torchfix_fx import hook
from torchfix_fx.editing import Contained, Edits, Target
from torchfix_fx.isolation import blocks, lock_order
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.isolation.locks import Lock
from torchfix_fx.native import mutex, thread_id

MODULE = "importlib._bootstrap"
PACKAGES = tuple(
    f"torch.{name}."
    for name in ("_dynamo", "_inductor", "_functorch", "_export", "export", "distributed", "onnx")
)
EFFECTS = [
    "Makes a thread wait to import from Dynamo, Inductor and the like while another thread does.",
    "Lends a blocked importer's module locks to the thread that it waits for.",
    "Has the importer of a submodule wait here for a half-run parent, and not in importlib.",
]

_lock = Lock(lock_order.IMPORTS)


class _Import(Block):
    """The run of one module. It is also what marks the module's spec: importlib asks it whether to wait."""

    def __init__(self, name: str) -> None:
        super().__init__({_Import: name}, reach="nobody")
        self.name, self.thread, self.to_undo = name, thread_id(), ExitStack()

    def begun(self) -> "_Import":
        try:
            self.begin()
        except BaseException:
            self.end()
            raise
        return self

    def begin(self) -> None:
        def blocked_importers() -> list[int]:
            others = (claim.thread for claim in _lock.holders() if claim.thread != self.thread)
            return [thread for thread in others if waits_for(thread, self.thread)]

        is_outermost = not blocks.own(_lock)
        super().begin()
        patch = "import-order" if self.name.startswith("torch.") else "library-import-order"
        self.to_undo.enter_context(_lock.hold(may_pass=lambda: bool(blocked_importers()), patch=patch))
        with mutex:
            self._borrow_locks(blocked_importers() if is_outermost else [])

    def _borrow_locks(self, lenders: list[int]) -> None:
        """Otherwise Python would report a deadlock where one thread simply gets a half-run module."""
        me, owners = self.thread, {lock: lock.owner for lock in module_locks()}
        loans = [
            lock
            for lock, owner in owners.items()
            if owner in lenders or (owner != me and _is_taken_early(lock) and waits_for(owner, me))
        ]
        for lock in loans:
            self.to_undo.callback(setattr, lock, "owner", owners[lock])
            lock.owner = me

    def end(self) -> None:
        with mutex:
            self.to_undo.close()
        super().end()

    def __bool__(self) -> bool:
        """Newer Pythons would block the importer of a submodule here, perhaps too late for a loan."""
        with Contained("import-order"):
            return self.thread == thread_id() or not _wants_a_submodule_of(self.name)
        return True


def is_importing_here() -> bool:
    """Whether this thread is running a module of those packages."""
    return blocks.own(_Import) is not None


def waits_for(thread: int | None, other: int) -> bool:
    """Whether the thread is blocked, perhaps through others, on a module's lock that the other holds."""
    passed = set()
    while thread is not None and thread not in passed:
        if thread == other:
            return True
        passed.add(thread)
        blocked_on: Any = sys.modules[MODULE]._blocking_on.get(thread)
        if isinstance(blocked_on, list):  # From Python 3.12.
            blocked_on = next(reversed(blocked_on), None)
        thread = blocked_on and blocked_on.owner
    return False


def module_locks() -> list[Any]:
    locks = (reference() for reference in sys.modules[MODULE]._module_locks.copy().values())
    return [lock for lock in locks if lock is not None]


def _is_taken_early(lock: Any) -> bool:
    """Whether the lock's holder has yet to start on its module, which is one of ours."""
    return lock.name.startswith(PACKAGES) and lock.name not in sys.modules


def _wants_a_submodule_of(name: str) -> bool:
    me = thread_id()
    mine = [lock.name for lock in module_locks() if lock.owner == me and _is_taken_early(lock)]
    children = [each for each in mine if each.rpartition(".")[0] == name]
    # One that has no file may be an alias that the parent has yet to make.
    folders = getattr(sys.modules.get(name), "__dict__", {}).get("__path__", [])
    return any(PathFinder.find_spec(child, folders) for child in children)


class _OrderingMark(hook.RunningMark):
    def __set__(self, spec: Any, running: object) -> None:
        if running and f"{spec.name}.".startswith(PACKAGES):
            with Contained("import-order"):
                running = _Import(spec.name).begun()
            vars(spec)["_initializing"] = running
            return
        mark = vars(spec).get("_initializing")
        try:
            super().__set__(spec, running)
        finally:
            if type(mark) is _Import:
                with Contained("import-order"):
                    mark.end()


def _lock_no_parents(edits: Edits, bootstrap: Any) -> None:
    stock_chain = bootstrap._get_module_chain

    @edits.replace(bootstrap, "_get_module_chain")
    def modules_to_lock(name: str) -> Any:
        return [name] if name.startswith(PACKAGES) else stock_chain(name)


def apply(edits: Edits) -> None:
    if hasattr(sys.modules[MODULE], "_get_module_chain"):  # From Python 3.15.
        _lock_no_parents(edits, sys.modules[MODULE])
    edits.set(ModuleSpec, "_initializing", _OrderingMark())


TARGETS = [Target(f"{MODULE}:_blocking_on"), Target(f"{MODULE}:_module_locks")]
