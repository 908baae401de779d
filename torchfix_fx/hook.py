"""The start-up hook: waits for torch, then for the other modules that patches need, and tells the engine.

It runs in every interpreter, so it imports only what Python has already loaded.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Taken before gevent can swap them for versions that treat each greenlet as a thread.
ThreadLocal = _thread._local
RLock = _thread.RLock
thread_id = _thread.get_ident

RUN_REQUEST = "_TORCHFIX_FX_RUN"  # How `torchfix-fx run` speaks to the interpreter that it becomes.
_ENGINE, _SESSION = "torchfix_fx.engine.lifecycle", "torchfix_fx.recording.session"
_ALL = ("1", "true", "t", "yes", "y", "on", "all", "*")
_watched: "set[str]" = set()
_executed: "set[str]" = set()
_followed_kinds: "dict[type, type]" = {}
_broken = False


def install() -> None:
    """Activate the package once torch is imported. torchfix_fx.pth calls this: never rename it."""
    if (request := os.environ.pop(RUN_REQUEST, None)) is not None:
        __import__(_SESSION)
        sys.modules[_SESSION].start_from_command(request)
    if not switched_off() and "torch" not in _watched:
        start()


def start() -> None:
    """Tell the engine about torch, now or once it is imported."""
    watch(["torch"])
    if is_imported("torch"):
        _tell_engine()


def items_of(variable: str) -> "list[str]":
    """The entries of a comma list in the environment, without the quotes that env files leave on them."""
    items = (item.strip().strip("\"'").strip() for item in os.environ.get(variable, "").split(","))
    return [item for item in items if item]


def switched_off() -> bool:
    return any(item.lower() in _ALL for item in items_of("TORCHFIX_FX_DISABLE"))


def is_imported(name: str) -> bool:
    """Whether the module's body has run to its end."""
    module = sys.modules.get(name)
    if module is None:
        return False
    return name in _executed or not _is_marked(getattr(module, "__spec__", None))


def watch(names: "Iterable[str]") -> None:
    """Tell the engine when each of these modules finishes importing."""
    # The finder is never removed, since that could break another thread's walk of the list.
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for name in set(names) - _watched:
        _watched.add(name)
        if name in sys.modules and not is_imported(name):
            _follow(sys.modules[name].__spec__)


def _finished(name: str) -> None:
    if name in _watched and name in sys.modules:  # A failed import has been removed by now.
        _executed.add(name)
        _tell_engine()


def _tell_engine() -> None:
    global _broken
    if _broken:
        return
    try:
        __import__(_ENGINE)
        sys.modules[_ENGINE].on_import()
    except Exception as error:  # Whatever went wrong here, the user's import must succeed.
        import logging

        _broken = True
        logging.getLogger("torchfix_fx").warning(
            "torchfix-fx could not start (%r). Set TORCHFIX_FX_DISABLE=1 to turn it off.", error
        )


class Follower:
    """Hears when a module in one of some packages is about to run, and when it has.

    In between, `excuses` says whether importlib should let this thread pass without waiting for the module.
    """

    def __init__(
        self,
        packages: "tuple[str, ...]",
        start: "Callable[[str], None]",
        end: "Callable[[str], None]",
        excuses: "Callable[[str], bool]",
    ) -> None:
        self.packages, self.start, self.end, self.excuses = packages, start, end, excuses


followers: "list[Follower]" = []


def _followers_of(name: str) -> "list[Follower]":
    return [follower for follower in followers if f"{name}.".startswith(follower.packages)]


class _Finder:
    """Lets the other finders locate a module, and then follows its loading."""

    _asking: "frozenset[str]" = frozenset()

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        wanted = name in _watched or _followers_of(name)
        if not wanted or name in cls._asking:  # Other hooks delegate as this one does, and come back here.
            return None
        cls._asking |= {name}  # Python calls finders under one lock.
        try:
            for finder in list(sys.meta_path):
                spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    _follow(spec)
                    if name in _watched and hasattr(spec.loader, "exec_module"):
                        spec.loader = _ByHandLoader(spec)
                    return spec
            return None
        finally:
            cls._asking -= {name}


def _follow(spec: "Any") -> None:
    """importlib marks a spec while its module runs. Noticing that puts no frame of ours on the stack."""
    plain = type(spec)
    if plain not in _followed_kinds:
        mark = property(_must_be_awaited, _notice)
        followed = type(plain.__name__, (plain,), {"_initializing": mark, "_plain": plain})
        _followed_kinds[plain] = _followed_kinds[followed] = followed
    spec.__class__ = _followed_kinds[plain]


def _is_marked(spec: "Any") -> bool:
    return bool(getattr(spec, "__dict__", {}).get("_initializing"))


def _must_be_awaited(spec: "Any") -> bool:
    return _is_marked(spec) and not any(follower.excuses(spec.name) for follower in _followers_of(spec.name))


def _notice(spec: "Any", running: bool) -> None:
    if running:
        if type(spec.loader) is _ByHandLoader:
            spec.loader.step_aside(spec.loader.module)
        for follower in _followers_of(spec.name):
            follower.start(spec.name)
        vars(spec)["_initializing"] = True
        return
    spec.__class__ = spec._plain
    try:
        _finished(spec.name)
    finally:
        spec._initializing = False
        for follower in _followers_of(spec.name):
            follower.end(spec.name)


class _ByHandLoader:
    """Follows a module that a program runs by itself, as LazyLoader does. Its spec is never marked."""

    def __init__(self, spec: "Any") -> None:
        self.spec, self.real = spec, spec.loader
        self.module: ModuleType | None = None

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "real"), name)

    def create_module(self, spec: "ModuleSpec") -> "ModuleType":
        self.module = self.real.create_module(spec) or type(sys)(spec.name)
        return self.module

    def exec_module(self, module: "ModuleType") -> None:
        self.spec.__class__ = getattr(self.spec, "_plain", type(self.spec))
        self.step_aside(module)
        self.real.exec_module(module)
        _finished(self.spec.name)

    def step_aside(self, module: "Any") -> None:
        if self.spec.loader is self:
            self.spec.loader = self.real
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self.real
