"""The environment variables that every interpreter reads as it starts. settings.py has those that come later."""

import os
import sys

RUN_REQUEST = "_TORCHFIX_FX_RUN"  # From `torchfix-fx run`: its pid, a space, and JSON.
_SESSION = "torchfix_fx.recording.session"
_ALL = ("1", "true", "t", "yes", "y", "on", "all", "*")


def items_of(variable: str) -> "list[str]":
    """The entries of a comma list in the environment, without the quotes that env files leave on them."""
    items = (item.strip().strip("\"'").strip() for item in os.environ.get(variable, "").split(","))
    return [item for item in items if item]


def means_yes(item: str) -> bool:
    return item.lower() in _ALL


def switched_off() -> bool:
    return any(map(means_yes, items_of("TORCHFIX_FX_DISABLE")))


def is_under_run() -> bool:
    return RUN_REQUEST in os.environ


def start_watching_if_asked() -> None:
    """The program that `run` starts is watched from now. Its children are once they import torch."""
    if os.environ.get(RUN_REQUEST, "").partition(" ")[0] == str(os.getppid()):
        __import__(_SESSION)
        sys.modules[_SESSION].start_under_run()
