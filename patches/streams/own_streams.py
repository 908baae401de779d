"""Lets a block of work draw from random generators of its own. The first `random_stream()` turns it on.

Symptom: a seeded request or trial can't be reproduced, and checkpointed dropout gets wrong gradients, when other
    threads draw.
Cause: torch has one generator for each device, which all threads draw from, seed and rewind.
Upstream: no report known.
Remove: when torch has generators for each thread.

From then on a compile draws from a copy of the stream, and so rewinds nobody.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target, mentions
from torchfix_fx.editing.edits import SET
from torchfix_fx.editing.functions import functions_in
from torchfix_fx.isolation import forks, threads
from torchfix_fx.isolation.lock_order import cuda_generator_locks
from torchfix_fx.patches.dynamo import seed_watch
from torchfix_fx.patches.streams import direct_draws, kernels, stream
from torchfix_fx.patches.streams.stream import SHARED, Use, current, on_a_copy

PRIMS = "torch._prims.rng_prims"
ACCELERATORS_GENERATOR = "torch._C._accelerator_getDefaultGenerator"
EFFECTS = ["Registers a Python kernel for each of ATen's random operators."]


class _Current:
    """What the names in torch's functions for seeds and states now mean."""

    default_generator = property(lambda _: current().cpu)
    # A capture draws from torch's own generator, and so has to save and set that one.
    default_generators = property(lambda _: SHARED if direct_draws.is_capturing() else current())

    def _lazy_call(self, action: Callable[[], object], **options: bool) -> None:
        own = current()
        if torch.cuda.is_initialized():
            action()
        elif own is SHARED:  # It runs on whichever thread starts CUDA.
            torch.cuda._lazy_call(functools.partial(_on_the_shared_stream, action), **options)
        else:
            own.waiting_for_cuda = [action] if options.get("seed_all") else [*own.waiting_for_cuda, action]


def _on_the_shared_stream(action: Callable[[], object]) -> None:
    with Use(SHARED):
        action()


def _generator_of(device: int) -> Any:
    torch.cuda.init()
    return current()[device]


def _has_own_stream() -> bool:
    return current() is not SHARED


def _may_draw_directly(operator: Any) -> bool:
    return getattr(operator, "namespace", None) != "aten"


def _around_a_saved_draw(op: Any) -> AroundHook:
    if _may_draw_directly(op) and _has_own_stream():
        mark = direct_draws.Mark()
        state, _ = yield
        state._torchfix_fx_mark = mark
        mark.look_for_direct_draws()


def _around_a_replay(rng_state: Any, op: Any) -> AroundHook:
    mark = getattr(rng_state, "_torchfix_fx_mark", None)
    if mark or not _may_draw_directly(op):
        with on_a_copy(), mark.replaying_direct_draws() if mark else nullcontext():
            yield


def _around_seeding() -> AroundHook:
    if not _has_own_stream():
        yield from direct_draws.around_a_cpu_use()


def apply(edits: Edits) -> None:
    _redirect_seeds_and_states(edits)
    _follow_compiled_checkpoints(edits)
    if torch.backends.cuda.is_built():
        _follow_cuda_graphs(edits)
    if getattr(sys.flags, "thread_inherit_context", False):
        _keep_from_new_threads(edits)
    edits.register(threads.needs_own_backward, _has_own_stream)
    edits.register(forks.after_fork, stream.share_with_a_forked_child)
    edits.register(seed_watch.has_own_stream, _has_own_stream)
    edits.register(seed_watch.around_compiles, on_a_copy)
    library = torch.library.Library("aten", "IMPL")
    edits.note("torch:ops.aten", SET, library._destroy)
    kernels.register(library)


def _redirect_seeds_and_states(edits: Edits) -> None:
    edits.redirect_in_module(torch.random, _Current(), "default_generator")
    for function in (torch.random.manual_seed, torch.random.seed, torch.random.set_rng_state):
        edits.surround(function)(_around_seeding)
    names = {"torch.cuda.default_generators": "default_generators", "_lazy_call": "_lazy_call"}
    offsets = [torch.cuda._get_generator, torch.cuda._set_rng_state_offset]
    for function in (*functions_in(torch.cuda.random), *offsets):
        if used := {name: meaning for name, meaning in names.items() if mentions(function, name)}:
            edits.redirect_to(function, _Current(), used)
    accelerator = sys.modules.get("torch.accelerator.random")
    for function in functions_in(accelerator) if accelerator and torch.backends.cuda.is_built() else ():
        if mentions(function, ACCELERATORS_GENERATOR):
            edits.redirect(function, {ACCELERATORS_GENERATOR: _generator_of})


def _follow_compiled_checkpoints(edits: Edits) -> None:
    prims = sys.modules[PRIMS]
    for key in (kernels.KEY.CPU, kernels.KEY.CUDA):
        edits.surround(prims.run_and_save_rng_state.py_kernels[key])(_around_a_saved_draw)
        edits.surround(prims.run_with_rng_state.py_kernels[key])(_around_a_replay)
    if not hasattr(prims, "graphsafe_run_with_rng_state"):  # Before torch 2.7.
        return

    @edits.surround(prims.graphsafe_run_with_rng_state.py_kernels[kernels.KEY.CUDA])
    def with_the_graphs_own_state(rng_state: Any) -> AroundHook:
        if _has_own_stream():
            kernels.warn_of_uncovered(
                "A compiled checkpoint on a GPU, with graphsafe_rng_functionalization on,"
            )
        with cuda_generator_locks[rng_state.device.index], Use(SHARED):
            yield


def _follow_cuda_graphs(edits: Edits) -> None:
    @edits.surround(torch.cuda.CUDAGraph.capture_begin)
    def tie_to_the_shared_state(self: Any) -> AroundHook:
        self._torchfix_fx_device = torch.cuda.current_device()
        with cuda_generator_locks[self._torchfix_fx_device]:
            direct_draws.last_use[self._torchfix_fx_device] = object()
            yield

    @edits.surround(torch.cuda.CUDAGraph.replay)
    def replay_from_the_stream(self: Any) -> AroundHook:
        device = getattr(self, "_torchfix_fx_device", torch.cuda.current_device())
        own = current()[device] if _has_own_stream() else None
        with cuda_generator_locks[device]:
            if own is None:
                direct_draws.last_use[device] = object()
                yield
                return None
            default = torch.cuda.default_generators[device]
            seed, offset = default.initial_seed(), default.get_offset()
            try:
                default.manual_seed(own.initial_seed()).set_offset(own.get_offset())
                yield
                own.set_offset(default.get_offset())
            finally:
                default.manual_seed(seed).set_offset(offset)


def _keep_from_new_threads(edits: Edits) -> None:
    """Without the GIL, a thread starts with a copy of its parent's context."""

    @edits.surround(threading.Thread.start)
    def outside_any_use() -> AroundHook:
        token = stream.innermost.set(None)
        try:
            yield
        finally:
            stream.innermost.reset(token)


TARGETS = [
    Target("torch.random:default_generator"),
    Target("torch.random:fork_rng"),
    Target("torch.cuda:_lazy_call", "callable, kwargs"),
    Target("torch.cuda:_get_generator", "device"),
    Target("torch.cuda.graphs:CUDAGraph.capture_begin"),
    Target("torch.cuda.graphs:CUDAGraph.replay"),
    Target(f"{PRIMS}:run_and_save_rng_state"),
    Target(f"{PRIMS}:run_with_rng_state"),
]
