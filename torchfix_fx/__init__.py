"""Makes torch.compile, FX tracing and flex_attention work from threads. Importing it activates it."""

# Every interpreter runs this file at start-up, so it loads nothing but the hook.
from torchfix_fx import hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from torchfix_fx.flex import compiled_flex_attention

__version__ = "0.1.0"
__all__ = ["PatchError", "apply", "compiled_flex_attention", "revert", "status"]


class PatchError(RuntimeError):
    """A patch could not be applied, or torch is too busy to be changed."""


def status() -> "dict[str, Any]":
    """Return the versions in use, and each patch's state with the reason for it."""
    return _engine().status()


def apply(strict: bool = False) -> "dict[str, Any]":
    """Apply the patches and return status(). With `strict`, raise PatchError if one stands down."""
    return _engine().apply(strict)


def revert() -> "dict[str, Any]":
    """Give torch its own objects back and return status()."""
    return _engine().revert()


def _engine() -> "ModuleType":
    import importlib

    # torch goes first: finishing its import loads the engine, which must not be half imported then.
    importlib.import_module("torch")
    return importlib.import_module("torchfix_fx.engine")


def __getattr__(name: str) -> "Any":
    if name != "compiled_flex_attention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchfix_fx.flex import compiled_flex_attention

    globals()[name] = compiled_flex_attention
    return compiled_flex_attention


hook.install()
