"""Lets one thread capture a CUDA graph while others go on using the GPU.

A capture is ruined by another thread's work on the same pooled stream. It also puts the default generator in a
mode in which other threads' random draws raise.
"""

import ctypes
import functools
from typing import Any

import torch

from torchfix_fx.isolation.lock_order import cuda_generator_locks
from torchfix_fx.patches.cuda.needs import Observer

_NON_BLOCKING = 1


def private_stream() -> Any:
    """A stream for captures on the current device. torch.cuda.Stream() hands the same 32 to everyone."""
    return _stream_of(torch.cuda.current_device())


@functools.cache
def _stream_of(device: int) -> Any:
    handle = ctypes.c_void_p()
    try:
        failed = torch.version.hip or ctypes.CDLL("libcuda.so.1").cuStreamCreate(
            ctypes.byref(handle), _NON_BLOCKING
        )
    except OSError:
        failed = True
    return torch.cuda.Stream(device) if failed else torch.cuda.ExternalStream(handle.value, device)


def capture(graph: Any, spare_generator: bool, **options: Any) -> Any:
    """torch.cuda.graph. With `spare_generator`, the graph can't draw, and other threads can."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    return torch.cuda.graph(_SparingGraph(graph, generator) if spare_generator else graph, **options)


class _SparingGraph:
    """Makes a graph tie up a copy of the default generator's state, and not the state itself."""

    def __init__(self, graph: Any, generator: Any) -> None:
        self.graph, self.generator, self.capture_end = graph, generator, graph.capture_end

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        with cuda_generator_locks[self.generator.device.index]:  # own-streams swaps its state too.
            self._begin(*args, **kwargs)

    def _begin(self, *args: Any, **kwargs: Any) -> None:
        real, spare = self.generator.graphsafe_get_state(), self.generator.clone_state()
        self._swap(real, spare)
        is_swapped = True

        # The graph takes hold of the state, allocates for it, and only then puts it in capture mode.
        # That allocation is the moment to swap back, so no thread ever meets a state in capture mode.
        def swap_back(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal is_swapped
            if is_swapped:
                is_swapped = False
                self._swap(spare, real)
            return func(*args, **kwargs)

        try:
            with Observer(swap_back):
                self.graph.capture_begin(*args, **kwargs)
        finally:
            if is_swapped:
                self._swap(spare, real)

    def _swap(self, old: Any, new: Any) -> None:
        new.set_offset(old.get_offset())
        self.generator.graphsafe_set_state(new)
        if old.get_offset() > new.get_offset():  # Another thread drew in between.
            new.set_offset(old.get_offset())
