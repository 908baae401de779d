"""How a patch is declared and probed, and the undoable ways to change torch. Nothing here imports torch."""

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.faults import Contained, for_the_program
from torchfix_fx.editing.functions import mentions
from torchfix_fx.editing.hooks import (
    AroundHook,
    Failed,
    Hook,
    HookRun,
    Return,
    context,
    context_with_fallback,
)

__all__ = [
    "AroundHook",
    "Contained",
    "Edits",
    "Failed",
    "Hook",
    "HookRun",
    "Return",
    "Target",
    "context",
    "context_with_fallback",
    "for_the_program",
    "mentions",
]
