"""The environment variables that every interpreter reads as it starts. settings.py has those that come later."""

import os
import sys

RUN_REQUEST = "_TORCHFIX_FX_RUN"  # How `torchfix-fx run` speaks to the interpreter that it becomes.
_SESSION = "torchfix_fx.recording.session"
_ALL = ("1", "true", "t", "yes", "y", "on", "all", "*")


def items_of(variable: str) -> "list[str]":
    """The entries of a comma list in the environment, without the quotes that env files leave on them."""
    items = (item.strip().strip("\"'").strip() for item in os.environ.get(variable, "").split(","))
    return [item for item in items if item]


def switched_off() -> bool:
    return any(item.lower() in _ALL for item in items_of("TORCHFIX_FX_DISABLE"))


def start_watching_if_asked() -> None:
    if (request := os.environ.pop(RUN_REQUEST, None)) is not None:
        __import__(_SESSION)
        sys.modules[_SESSION].start_from_command(request)
