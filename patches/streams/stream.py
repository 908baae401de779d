"""A stream is a set of generators, one for the CPU and one for each CUDA device, that stands in for torch's own.

Guarantees: a stream is in use in one context: a thread, or an asyncio task with the tasks and `to_thread` calls
    that it makes meanwhile. A use can end in any context, and that ends it for all.
Locks: a device's generator lock, for each call on torch's own generator of that device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, context
from torchfix_fx.patches.streams.direct_draws import on_cuda, on_the_cpu


class Stream:
    def __init__(self, cpu: Any, new_cuda_generator: Callable[[int], Any]) -> None:
        self.cpu, self._new_cuda_generator = cpu, new_cuda_generator
        self._cuda: dict[int, Any] = {}
        self.waiting_for_cuda: list[Callable[[], object]] = []  # Seeding mustn't start CUDA.

    def __getitem__(self, device: int) -> Any:
        """The generator of a CUDA device, as in `torch.cuda.default_generators`."""
        if self.waiting_for_cuda:
            waiting, self.waiting_for_cuda = self.waiting_for_cuda, []
            with Use(self):
                for action in waiting:
                    action()
        if device not in self._cuda:
            self._cuda[device] = self._new_cuda_generator(device)
        return self._cuda[device]


def seeded(seed: int) -> Stream:
    """It starts as torch's own streams do after `torch.manual_seed(seed)`."""
    return Stream(
        torch.Generator().manual_seed(seed),
        lambda device: torch.Generator(f"cuda:{device}").manual_seed(seed),
    )


class _LockedGenerator:
    """torch's own generator of a CUDA device, which kernels.py lends to other streams under this lock."""

    def __init__(self, device: int) -> None:
        self.device = device

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(
            on_cuda, self.device, getattr(torch.cuda.default_generators[self.device], name)
        )


class _Shared:
    """torch's own generators, in the shape of a stream."""

    cpu = torch.default_generator

    def __getitem__(self, device: int) -> _LockedGenerator:
        return _LockedGenerator(device)


SHARED: Any = _Shared()
# Each gives the stream of a thread that is outside any use, or None.
of_this_thread: list[Callable[[], Stream | None]] = []
_forked_in: list[Stream] = []


class Use:
    """`with Use(stream):` draws from that stream."""

    def __init__(self, stream: Stream) -> None:
        self.stream: Stream | None = stream

    def __enter__(self) -> None:
        self.outer: Use | None = _open_use()
        innermost.set(self)

    def __exit__(self, *error: object) -> None:
        self.stream = None
        innermost.set(_open_use())


innermost: ContextVar[Use | None] = ContextVar("torchfix_fx random stream", default=None)


def _open_use() -> Use | None:
    use = innermost.get()
    while use is not None and use.stream is None:
        use = use.outer
    return use


def current() -> Stream:
    if (use := _open_use()) is not None and (stream := use.stream) is not None:
        return stream
    if _forked_in:
        _share(_forked_in.pop())
    return (of_this_thread and of_this_thread[0]()) or SHARED


def share_with_a_forked_child() -> None:
    """The stream becomes the child's shared one, which a DataLoader's worker then seeds for all its threads.

    That waits for the first draw: a lost thread may be holding the generator's mutex, and the child may need none.
    """
    if (own := current()) is not SHARED:
        _forked_in.append(own)
        innermost.set(None)


def _share(own: Stream) -> None:
    on_the_cpu(torch.default_generator.set_state, own.cpu.get_state())
    if not torch.cuda._is_in_bad_fork():
        torch.cuda.manual_seed_all(own.cpu.initial_seed())


@context
def on_a_copy() -> AroundHook:
    """For code that puts the stream back when it is done. On a copy, that takes back no other thread's draws."""
    original = current()
    with Use(Stream(original.cpu.clone_state(), lambda device: original[device].clone_state())):
        yield
