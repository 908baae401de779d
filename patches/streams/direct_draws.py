"""Notices draws that take torch's own generator past the dispatcher, as C++ extensions and AOTInductor's code do.

No stream can reach those. Every other use of that generator is noted here, so a generator that has moved with no
such use has had one.

Guarantees: no false alarm. A direct draw is missed if the same generator also had a noted use between the two looks.
Locks: a device's generator lock, while its state is read.
"""

from __future__ import annotations

import ctypes
from contextlib import AbstractContextManager
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, context
from torchfix_fx.isolation.lock_order import cuda_generator_locks
from torchfix_fx.log import warn_once

CPU = -1  # Where a CUDA device's index would be.
last_use: dict[int, object] = {}  # By device, a new object for each. A CUDA device's is set under its lock.
_cpu_users: list[None] = []
_has_had_one: set[int] = set()


def on_the_cpu(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call something that may use torch's own CPU generator."""
    use = object()  # An interrupt after a call in `finally` would skip the rest of it.
    try:
        _cpu_users.append(None)
        return function(*args, **kwargs)
    finally:
        last_use[CPU] = use
        _cpu_users.pop()


def on_cuda(device: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with cuda_generator_locks[device]:
        last_use[device] = object()
        return function(*args, **kwargs)


def around_a_cpu_use() -> AroundHook:
    use = object()
    try:
        _cpu_users.append(None)
        yield
    finally:
        last_use[CPU] = use
        _cpu_users.pop()


def _state_of(device: int) -> Any:
    if device == CPU:
        return torch.default_generator.get_state()
    with cuda_generator_locks[device]:
        return torch.cuda.default_generators[device].get_state()


def _set_state(device: int, state: Any) -> None:
    if device == CPU:
        on_the_cpu(torch.default_generator.set_state, state)
    else:
        on_cuda(device, torch.cuda.default_generators[device].set_state, state)


def _bytes_of(state: Any) -> bytes:
    """An operator would show in the program's modes and traces."""
    with torch._C.DisableTorchFunction():
        return ctypes.string_at(state.data_ptr(), state.nbytes)


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing())


def _devices() -> range:
    has_cuda = torch.cuda.is_initialized() and not is_capturing()
    return range(CPU, len(torch.cuda.default_generators) if has_cuda else 0)


def _is_in_use(device: int) -> bool:
    """Then its state tells nothing, and reading it would hold the GIL until that draw ends."""
    return device == CPU and bool(_cpu_users)


class Mark:
    """torch's own generators at one moment."""

    def __init__(self) -> None:
        self.uses = last_use.copy()
        wanted = [device for device in _devices() if device in _has_had_one or not _is_in_use(device)]
        self.states = {device: _state_of(device) for device in wanted}

    def _is_unused(self, device: int) -> bool:
        return not _is_in_use(device) and last_use.get(device) is self.uses.get(device)

    def look_for_direct_draws(self) -> None:
        for device in filter(self._is_unused, self.states.keys() & _devices()):
            if _bytes_of(_state_of(device)) != _bytes_of(self.states[device]) and self._is_unused(device):
                _has_had_one.add(device)
                warn_once(
                    "something uses torch's default generator directly, as a C++ extension can, and so doesn't draw "
                    "from the random stream of its block or thread. See docs/random-streams.md."
                )

    def replaying_direct_draws(self) -> AbstractContextManager[Any]:
        """Rewinds each generator that is known to have them, for a while, as a checkpoint does on stock torch."""
        self.look_for_direct_draws()
        devices = _has_had_one.intersection(self.states, _devices())
        return _rewound({device: self.states[device] for device in devices})


@context
def _rewound(states: dict[int, Any]) -> AroundHook:
    now = {device: _state_of(device) for device in states}
    try:
        for device, state in states.items():
            _set_state(device, state)
        yield
    finally:
        for device, state in now.items():
            _set_state(device, state)
