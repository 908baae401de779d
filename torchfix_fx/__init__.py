"""Makes torch.compile, FX tracing and flex_attention work from threads. Importing it activates it."""

# Every interpreter runs this file at start-up, so it loads nothing but the hook.
from torchfix_fx import hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from torchfix_fx.background import compile_in_background, wait_for_compiles
    from torchfix_fx.errors import PatchError
    from torchfix_fx.flex import compiled_flex_attention
    from torchfix_fx.streams import random_stream

__version__ = "0.3.0"
__all__ = [
    "PatchError",
    "apply",
    "compile_in_background",
    "compiled_flex_attention",
    "random_stream",
    "report",
    "revert",
    "status",
    "wait_for_compiles",
    "watch",
]
_LOADED_ON_USE = {
    "PatchError": "errors",
    "compiled_flex_attention": "flex",
    "random_stream": "streams",
    "compile_in_background": "background",
    "wait_for_compiles": "background",
}


def status() -> "dict[str, Any]":
    """Return the versions in use, and each patch's state with the reason for it."""
    return _load("engine.status").status()


def apply(strict: bool = False) -> "dict[str, Any]":
    """Apply the patches and return status(). With `strict`, raise PatchError if one stands down or has failed."""
    _load("engine.lifecycle").apply(strict)
    return status()


def revert() -> "dict[str, Any]":
    """Give torch its own objects back and return status()."""
    _load("engine.lifecycle").revert()
    return status()


def watch() -> None:
    """Start recording what this process's threads do to each other in torch."""
    _load("recording.session").start_in_process()


def report() -> "dict[str, Any]":
    """Return what has been recorded since watch(), as a dict that is ready for JSON."""
    return _load("recording.journal").report()


def _load(module: str) -> "ModuleType":
    import importlib

    if module.startswith("engine."):
        # Whoever finishes that import loads the engine, and needs its locks.
        importlib.import_module("torch")
    return importlib.import_module(f"{__name__}.{module}")


def __getattr__(name: str) -> "Any":
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_load(_LOADED_ON_USE[name]), name)
    return globals()[name]


hook.install()
