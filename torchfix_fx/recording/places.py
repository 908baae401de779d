"""Finds the user's own line in a stack."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from torchfix_fx.isolation import frames

_NOT_THE_USERS = {"torch", "functorch", "onnxscript", *sys.stdlib_module_names}


def is_users(frame: FrameType | frames.Snapshot) -> bool:
    package, torch_folder = frames.package_of(frame), getattr(sys.modules.get("torch"), "__path__", [])
    is_generated = frame.f_code.co_filename.startswith(("<eval", "<frozen", *torch_folder))
    is_ours = package == "torchfix_fx" and not frames.module_of(frame).startswith("torchfix_fx.check")
    return not (package in _NOT_THE_USERS or is_generated or is_ours)


def here() -> str | None:
    frame = next(filter(is_users, frames.callers()), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None


def definition_of(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"


def name_of(code: CodeType) -> str:
    return getattr(code, "co_qualname", code.co_name)


def lines_of(stack: frames.Stack) -> list[str]:
    """A stack, outermost first."""
    return [
        f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" for frame in reversed(stack)
    ]
