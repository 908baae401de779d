"""Lets one thread capture a CUDA graph while others go on using the GPU.

A capture is ruined by another thread's device-wide synchronize, or by its work on the same pooled stream.
It also puts the default generator in a mode in which other threads' random draws raise.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchfix_fx.patches.cuda.gates import gate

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


class _Observer(TorchDispatchMode):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})


class Needs:
    """What a graph's code uses that matters to a capture, learnt by watching it run once."""

    def __init__(self) -> None:
        self.known = self.random_numbers = self.cudnn = False

    def learn(self, model: Callable[[Any], Any], inputs: Any, device: int) -> Any:
        generator = torch.cuda.default_generators[device]

        def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            offset = generator.get_offset()
            result = func(*args, **kwargs)
            self.cudnn |= "convolution" in func.__name__ or "cudnn" in func.__name__
            # The offset alone won't do, since other threads move it too.
            self.random_numbers |= generator.get_offset() != offset and _may_draw(func, args, kwargs)
            return result

        with _Observer(run):
            outputs = model(inputs)
        self.known = True
        return outputs


def _may_draw(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func.namespace not in ("aten", "inductor"):
        return True
    given = {**dict(zip((each.name for each in func._schema.arguments), args, strict=False)), **kwargs}
    has_dropout = any(each.name == "dropout_p" for each in func._schema.arguments)
    return torch.Tag.nondeterministic_seeded in func.tags and (
        not has_dropout or bool(given.get("dropout_p"))
    )


@contextmanager
def capture(graph: Any, spare_generator: bool, **options: Any) -> Iterator[None]:
    """torch.cuda.graph behind the gate. With `spare_generator`, the graph can't draw, and others can."""
    device = torch.cuda.current_device()
    target = _SparingGraph(graph, torch.cuda.default_generators[device]) if spare_generator else graph
    with gate(device).closed(), torch.cuda.graph(target, **options):
        yield


class _SparingGraph:
    """Makes a graph tie up a copy of the default generator's state, and not the state itself."""

    def __init__(self, graph: Any, generator: Any) -> None:
        self.graph, self.generator, self.capture_end = graph, generator, graph.capture_end

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        real, spare = self.generator.graphsafe_get_state(), self.generator.clone_state()
        swapped = [self._swap(real, spare)]

        # The graph takes hold of the state, allocates for it, and only then puts it in capture mode.
        # That allocation is the moment to swap back, so no thread ever meets a state in capture mode.
        def swap_back(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if swapped:
                swapped.pop()
                self._swap(spare, real)
            return func(*args, **kwargs)

        try:
            with _Observer(swap_back):
                self.graph.capture_begin(*args, **kwargs)
        finally:
            if swapped:
                self._swap(spare, real)

    def _swap(self, old: Any, new: Any) -> bool:
        new.set_offset(old.get_offset())
        self.generator.graphsafe_set_state(new)
        if old.get_offset() > new.get_offset():  # Another thread drew in between.
            new.set_offset(old.get_offset())
        return True
