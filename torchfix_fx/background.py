"""`compile_in_background` and `wait_for_compiles`. patches/background does the work."""

from __future__ import annotations

import functools
import sys
from importlib import import_module
from typing import Any

from torchfix_fx.log import warn_once

_PATCH, _WORKER = "background-worker", "torchfix_fx.patches.background.background_worker"


def compile_in_background(model: Any = None, **compile_options: Any) -> Any:
    """Like `torch.compile`, but a call that needs a compile runs eagerly, at once, while another thread compiles."""
    if model is None:
        return functools.partial(compile_in_background, **compile_options)
    torch = import_module("torch")
    import_module("torch._dynamo")
    lifecycle = import_module("torchfix_fx.engine.lifecycle")
    if not lifecycle.turn_on(_PATCH):
        state = lifecycle.states.get(_PATCH)
        warn_once(
            "compile_in_background() will compile in the call, as torch.compile does. It needs torch 2.7 or later, "
            f"and the patch {_PATCH}" + (f": {state.reason}." if state else ", but the package is off.")
        )
        return torch.compile(model, **compile_options)
    this_thread = sys.modules[_WORKER].this_thread
    try:
        this_thread.asks_for_background = True
        return torch.compile(model, **compile_options)
    finally:
        this_thread.asks_for_background = False


def wait_for_compiles(timeout: float | None = None) -> bool:
    """Return True once no compile is pending in the background, or False after `timeout` seconds."""
    backlog = getattr(sys.modules.get(_WORKER), "backlog", None)
    return backlog is None or backlog.wait(timeout)
