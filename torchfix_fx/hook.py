"""The start-up hook: waits for torch, then for the other modules that patches need, and tells the engine.

It runs in every interpreter, so it imports only what Python has already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_watched: "set[str]" = set()
_executed: "set[str]" = set()
_broken = False


def install() -> None:
    """Activate the package once torch is imported. torchfix_fx.pth calls this: never rename it."""
    if switched_off() or "torch" in _watched:
        return
    watch(["torch"])
    if is_imported("torch"):
        _tell_engine()


def switched_off() -> bool:
    return os.environ.get("TORCHFIX_FX_DISABLE", "").strip().lower() in ("1", "true", "yes", "on")


def is_imported(name: str) -> bool:
    """Whether the module's body has run to its end."""
    module = sys.modules.get(name)
    if module is None:
        return False
    return name in _executed or not getattr(getattr(module, "__spec__", None), "_initializing", False)


def watch(names: "Iterable[str]") -> None:
    """Tell the engine when each of these modules finishes importing."""
    # The finder is never removed, since that could break another thread's walk of the list.
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for name in set(names) - _watched:
        _watched.add(name)
        if name in sys.modules and not is_imported(name):
            _watch_half_imported(sys.modules[name].__spec__)


def _watch_half_imported(spec: "Any") -> None:
    """The finder has missed this import, but importlib still has to mark the spec as finished."""
    plain = type(spec)

    def notice(spec: "Any", name: str, value: object) -> None:
        if name == "_initializing" and not value:
            object.__setattr__(spec, "__class__", plain)
            if spec.name in sys.modules:  # A failed import has been removed by now.
                _executed.add(spec.name)
                _tell_engine()
        object.__setattr__(spec, name, value)

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": notice})


def _tell_engine() -> None:
    global _broken
    if _broken:
        return
    try:
        from torchfix_fx import engine

        engine.on_import()
    except Exception as error:  # Whatever went wrong here, the user's import must succeed.
        import logging

        _broken = True
        logging.getLogger("torchfix_fx").warning(
            "torchfix-fx could not start (%r). Set TORCHFIX_FX_DISABLE=1 to turn it off.", error
        )


class _Finder:
    """Lets the other finders locate a watched module, then follows its loading."""

    _asking: "frozenset[str]" = frozenset()

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        # Other import hooks delegate as this one does, and so come back here.
        if name not in _watched or name in cls._asking:
            return None
        cls._asking |= {name}
        try:
            for finder in list(sys.meta_path):
                spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec)
                    return spec
            return None
        finally:
            cls._asking -= {name}


class _Loader:
    """Stands in for a module's loader until the module starts to run."""

    def __init__(self, spec: "Any") -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        if self._spec.loader is self:
            self._spec.loader = self._loader
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        self._loader.exec_module(module)
        _executed.add(self._spec.name)
        _tell_engine()
