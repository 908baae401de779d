"""A part of own-streams: a checkpoint of a block or thread with its own stream replays its draws on a copy.

Symptom: none on stock torch. Without this, a backward pass outside its block would replay on the shared stream.
Cause: the replay sets the stream of whichever thread runs it, and puts it back.
Upstream: not a fault of torch.
Remove: with own-streams.

A checkpoint that drew from the shared stream replays there, as on stock torch.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target, context, mentions
from torchfix_fx.editing.functions import functions_in
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.streams.direct_draws import Mark
from torchfix_fx.patches.streams.stream import SHARED, Use, current, on_a_copy

MODULE = "torch.utils.checkpoint"


class _Own(ThreadLocal):
    begin_replay: Callable[[Any], None]


_own = _Own()


def _get_rng_state() -> Any:
    state = torch.get_rng_state()
    state._torchfix_fx_mark = None if current() is SHARED else Mark()
    return state


@context
def _fork_rng(*args: Any, **kwargs: Any) -> AroundHook:
    """Only the next call, which has the saved state, tells which stream to fork."""

    def begin_replay(state: Any) -> None:
        if mark := getattr(state, "_torchfix_fx_mark", None):
            replay.enter_context(on_a_copy())
            replay.enter_context(mark.replaying_direct_draws())
            return
        if hasattr(state, "_torchfix_fx_mark"):  # Otherwise other code has saved it, as a subclass may.
            replay.enter_context(Use(SHARED))
        replay.enter_context(torch.random.fork_rng(*args, **kwargs))

    with ExitStack() as replay:
        _own.begin_replay = begin_replay
        yield


def _set_rng_state(state: Any) -> None:
    _own.begin_replay(state)
    torch.set_rng_state(state)


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]
    saving = {"torch.get_rng_state": _get_rng_state}
    replaying = {"torch.random.fork_rng": _fork_rng, "torch.set_rng_state": _set_rng_state}
    edits.redirect(module.CheckpointFunction.forward, saving)
    for function in functions_in(module):
        if mentions(function, "fork_rng") and "<locals>" not in function.__qualname__:
            edits.redirect(function, replaying | (saving if mentions(function, *saving) else {}))


TARGETS = [Target(f"{MODULE}:CheckpointFunction.backward", "ctx, args")]
