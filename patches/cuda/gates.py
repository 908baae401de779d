"""Keeps one device's CUDA graph captures apart from the calls that would ruin them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torchfix_fx.hook import thread_id
from torchfix_fx.isolation import forks, waits


class Gate:
    def __init__(self) -> None:
        self._recording = waits.Lock()
        self.capturer: int | None = None
        self._passing: dict[object, int] = {}  # Each pass, and its thread.
        self._lock = forks.new_lock()

    def recording(self) -> AbstractContextManager[None]:
        """Warm-ups and captures share a stream, so they take turns."""
        return waits.turn(self._recording, "recording a CUDA graph")

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Make a device-wide call, once no other thread is capturing."""
        ticket = object()

        def enter() -> bool:
            with self._lock:
                if self.capturer in (None, thread_id()):
                    self._passing[ticket] = thread_id()
                return ticket in self._passing

        try:
            waits.wait(enter, lambda: self.capturer or 0, "capturing a CUDA graph")
            yield
        finally:
            self._passing.pop(ticket, None)

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Capture, once the calls that are passing have ended."""

        def other_passer() -> int:
            return next((thread for thread in self._passing.copy().values() if thread != thread_id()), 0)

        with self.recording():
            is_nested = self.capturer == thread_id()
            try:
                with self._lock:
                    self.capturer = thread_id()
                waits.wait(lambda: not other_passer(), other_passer, "a device-wide CUDA call")
                yield
            finally:
                if not is_nested:
                    self.capturer = None


gates: dict[int, Gate] = {}


def gate(device: int) -> Gate:
    return gates.get(device) or gates.setdefault(device, Gate())
