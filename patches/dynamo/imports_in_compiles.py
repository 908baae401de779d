"""Keeps a compile, and an import that calls compiled code, from waiting for each other.

Symptom: both threads hang for good.
Cause: Dynamo runs the import statements that it traces, so it waits for a module's lock while it holds the compile
    lock. Another thread is importing that module, whose top level needs the compile lock, say to warm a model up.
Upstream: no report known.
Remove: when Dynamo doesn't import under its lock.

A compile that is about to wait for another thread's import is abandoned. Its thread makes that import without the
compile lock, and starts the compile again. That can't be done if the import is made by a backend, or by the top level
of a module that the compile is itself importing. Then the other thread gives way: the compiled call in its module's
top level runs uncompiled, with one warning.

Not handled: a reset in that module's top level, which can't give way.
Locks: only torch's compile lock, and only where torch takes it too.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Failed, Return, Target, faults, for_the_program
from torchfix_fx.isolation import threads
from torchfix_fx.log import warn_once
from torchfix_fx.native import ThreadLocal, thread_id
from torchfix_fx.patches.dynamo.cache_entries import run_uncompiled
from torchfix_fx.patches.dynamo.shapes import Frame
from torchfix_fx.patches.process import import_order

DYNAMO, CONVERT = "torch._dynamo.convert_frame", "torch._dynamo.symbolic_convert"
POLL_SECONDS = 0.05  # How often an importer that waits for the compile lock looks at its holder.


class _WouldWait(BaseException):
    """Abandons a compile. Dynamo's own handlers would catch an Exception."""

    def __init__(self, modules: set[str], do_import: Callable[[], object]) -> None:
        self.modules, self.do_import = modules, do_import


class _ThisThread(ThreadLocal):
    can_start_again = False
    # An import in a cycle returns while its module still runs, so a call starts again only once for each module.
    waited_for: frozenset[str] = frozenset()
    # A compile in the background sets this. It is given the module, and raises.
    in_place_of_waiting: Callable[[str], None] | None = None


this_thread = _ThisThread()


def _import(names: Callable[[], list[str]], do_import: Callable[[], object]) -> object:
    me, locks = thread_id(), import_order.module_locks()
    busy = {lock.name for lock in locks if lock.owner not in (None, me)} - this_thread.waited_for
    if this_thread.in_place_of_waiting and busy and (needed := busy.intersection(names())):
        this_thread.in_place_of_waiting(min(needed))
    if this_thread.can_start_again and busy and (needed := busy.intersection(names())):
        raise _WouldWait(needed, do_import)
    outer = this_thread.can_start_again
    try:
        this_thread.can_start_again = False  # Starting again in mid-import would repeat its effects.
        return for_the_program(do_import)
    finally:
        this_thread.can_start_again = outer


def _with_parents(name: str) -> list[str]:
    """The modules that an import of this one may wait for."""
    parent = name.rpartition(".")[0]
    return [name] if name in sys.modules or not parent else [name, *_with_parents(parent)]


def _import_module(name: str) -> object:
    """Dynamo needs only the module object, so a compile in the background takes even one that is half imported."""
    if this_thread.in_place_of_waiting and name in sys.modules:
        return sys.modules[name]
    return _import(lambda: _with_parents(name), lambda: importlib.import_module(name))


def _import_statement(
    name: str, fromlist: Sequence[str] | None, level: int, globals: dict[str, Any]
) -> object:
    def names() -> list[str]:
        package = (globals.get("__package__") or "").rsplit(".", level - 1)[0] if level else ""
        module = f"{package}.{name}".strip(".")
        results = [f"{module}.{each}" for each in fromlist] if fromlist else [module.partition(".")[0]]
        return [*_with_parents(module), *results]

    return _import(
        names, functools.partial(__import__, name, fromlist=fromlist, level=level, globals=globals)
    )


def apply(edits: Edits) -> None:
    _import_outside_the_lock(edits)
    _let_importers_give_way(edits)


def _import_outside_the_lock(edits: Edits) -> None:
    convert = sys.modules[CONVERT]
    translator = convert.InstructionTranslatorBase
    edits.redirect(translator.IMPORT_NAME, {"__import__": _import_statement})
    # From torch 2.7, import_source leaves the import to _import_module.
    importer = getattr(convert, "_import_module", translator.import_source)
    edits.redirect(importer, {"importlib.import_module": _import_module})

    @edits.surround(sys.modules[DYNAMO].CatchErrorsWrapper.__call__)
    def start_again(self: Any, frame: Frame, cache_entry: object, frame_state: object) -> AroundHook:
        outer, waited_for = this_thread.can_start_again, this_thread.waited_for
        try:
            this_thread.can_start_again = not threads.compile_lock()._is_owned()
            yield
            return None
        except Failed as failure:
            if not isinstance(stop := failure.error, _WouldWait):
                raise
        finally:
            this_thread.can_start_again = outer
        try:
            stop.do_import()
        except Exception as error:
            # The next attempt meets any other error again, where Dynamo expects it.
            if faults.is_interruption(error):
                raise
        try:
            this_thread.waited_for |= stop.modules
            return Return(for_the_program(self, frame, cache_entry, frame_state))
        finally:
            this_thread.waited_for = waited_for


def _let_importers_give_way(edits: Edits) -> None:
    dynamo = sys.modules[DYNAMO]

    @edits.surround(dynamo.CatchErrorsWrapper.__call__, part="compile_lock")
    def give_way() -> AroundHook:
        lock, me = dynamo.compile_lock, thread_id()
        if lock._is_owned() or all(each.owner != me for each in import_order.module_locks()):
            return None
        try:
            while not import_order.waits_for(threads.compile_lock_holder(), me):
                if for_the_program(lock.acquire, timeout=POLL_SECONDS):
                    yield
                    return None
        finally:
            if lock._is_owned():
                lock.release()
        warn_once(
            "a compiled call in a module's top level ran uncompiled, because another thread's compile was waiting "
            "for that module. Import it before threads start."
        )
        return Return(run_uncompiled())


TARGETS = [
    Target(f"{DYNAMO}:CatchErrorsWrapper.__call__", "self, frame, cache_entry, frame_state"),
    Target(f"{CONVERT}:InstructionTranslatorBase.IMPORT_NAME", "self, inst"),
    Target(f"{CONVERT}:InstructionTranslatorBase.import_source", until="2.7"),
]
