"""The start-up hook: tells the engine when torch, or another module that a patch waits for, has been imported.

It runs in every interpreter, so it imports only what Python has already loaded.

Guarantees: it finds and loads nothing itself. Specs, loaders, other finders and an import's stack stay as they are.
Assumes: importlib sets `spec._initializing` while a module runs, whichever finder found it (Python 3.10 to 3.15).
Locks: none of its own. The engine is called while the finished module's import lock is still held.
"""

import sys

from torchfix_fx import environment, native  # noqa: F401  `native` has to be loaded before gevent is.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import ModuleType
    from typing import Any

_ENGINE = "torchfix_fx.engine.lifecycle"
_importlib = sys.modules["_frozen_importlib"]
_SourceFileLoader = sys.modules["_frozen_importlib_external"].SourceFileLoader
_watched: "set[str]" = set()
_executed: "set[str]" = set()
_broken = _follows_runs_by_hand = False


def install() -> None:
    """Activate the package once torch is imported. torchfix_fx.pth calls this: never rename it."""
    if "torch" not in _watched and (environment.is_under_run() or not environment.switched_off()):
        start()
        environment.start_watching_if_asked()  # Last, so that a fault in it leaves the fixes on.


def start() -> None:
    """Tell the engine about torch, now or once it is imported."""
    watch(["torch"])
    if is_imported("torch"):
        _tell_engine()


def watch(names: "Iterable[str]") -> None:
    """Tell the engine when each of these modules finishes importing."""
    if not _watched:
        _importlib.ModuleSpec._initializing = RunningMark()
        # It stays: removing it could break another thread's walk of the list.
        sys.meta_path.insert(0, _Finder)
    _watched.update(names)


def is_imported(name: str) -> bool:
    """Whether the module's body has run to its end."""
    module = sys.modules.get(name)
    return module is not None and (name in _executed or not _is_running(getattr(module, "__spec__", None)))


def _is_running(spec: object) -> bool:
    return getattr(spec, "__dict__", {}).get("_initializing", False) is not False


class RunningMark(int):
    """Hears importlib mark a spec. It has no __get__ and is false, so reading the mark runs no Python."""

    def __set__(self, spec: "Any", running: object) -> None:
        try:
            # A failed import has left sys.modules by now. A mock, such as Sphinx makes, has no origin.
            if not running and spec.name in _watched and spec.name in sys.modules and spec.origin:
                _executed.add(spec.name)
                _tell_engine()
        except BaseException:
            _give_to_parent(spec.name)
            raise
        finally:
            vars(spec)["_initializing"] = running


def _give_to_parent(name: str) -> None:
    """importlib's last step, which an interruption skips. The module stays imported, so nothing else would take it."""
    parent, _, child = name.rpartition(".")
    if parent in sys.modules and name in sys.modules:
        setattr(sys.modules[parent], child, sys.modules[name])


def _tell_engine() -> None:
    global _broken
    if _broken:
        return
    try:
        _call_engine()
    except Exception as error:
        faults = sys.modules.get("torchfix_fx.editing.faults")
        if isinstance(error, TimeoutError) or (faults and faults.is_interruption(error)):
            _call_engine()  # The program may carry on, and no later import may come to apply the rest.
            raise
        # Whatever else went wrong here, the user's import must succeed.
        import logging

        _broken = True
        logging.getLogger("torchfix_fx").warning(
            "torchfix-fx could not start (%r). Set TORCHFIX_FX_DISABLE=1 to turn it off.", error
        )


def _call_engine() -> None:
    __import__(_ENGINE)
    sys.modules[_ENGINE].on_import()


def _is_by_hand(name: object) -> bool:
    """Whether this is a watched module that no import statement is at work on."""
    return name in _watched and name not in _importlib._module_locks


class _Finder:
    """Finds nothing. It notices a program that looks a module up, and so may run it by hand, as LazyLoader does."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        global _follows_runs_by_hand
        if _is_by_hand(name) and not _follows_runs_by_hand:
            _follows_runs_by_hand = True
            owner = next(kind for kind in _SourceFileLoader.__mro__ if "exec_module" in vars(kind))
            owner.exec_module = _MarkingExecModule(vars(owner)["exec_module"])


class _MarkingExecModule:
    """Marks the spec of a watched module that is run by hand. Every other module gets the loader's own method."""

    def __init__(self, method: "Any") -> None:
        self.method = method

    def __get__(self, loader: object, kind: "type | None" = None) -> "Any":
        stock = self.method.__get__(loader, kind)
        if not _is_by_hand(getattr(loader, "name", None)):
            return stock

        def exec_module(module: "ModuleType") -> None:
            spec: Any = module.__spec__
            if spec is None or _is_running(spec):
                return stock(module)
            spec._initializing = True
            try:
                return stock(module)
            finally:
                spec._initializing = False

        return exec_module
