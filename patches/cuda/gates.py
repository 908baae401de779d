"""Keeps one device's CUDA graph captures apart from the calls that would ruin them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchfix_fx.hook import thread_id
from torchfix_fx.isolation import waits


class Gate:
    def __init__(self) -> None:
        self.recording = waits.Lock()  # Warm-ups and captures share a stream, so they take turns.
        self.capturer: int | None = None
        self._passing: dict[object, int] = {}  # Each pass, and its thread.
        self._changed = threading.Condition()

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Make a device-wide call, once no other thread is capturing."""
        ticket = object()

        def enter() -> bool:
            if self.capturer in (None, thread_id()):
                self._passing[ticket] = thread_id()
            return ticket in self._passing

        try:
            self._wait(enter, lambda: self.capturer or 0, "capturing a CUDA graph")
            yield
        finally:
            with self._changed:
                self._passing.pop(ticket, None)
                self._changed.notify_all()

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Capture, once the calls that are passing have ended."""

        def other_passer() -> int:
            return next((thread for thread in list(self._passing.values()) if thread != thread_id()), 0)

        try:
            with self._changed:
                self.capturer = thread_id()
            self._wait(lambda: not other_passer(), other_passer, "a device-wide CUDA call")
            yield
        finally:
            with self._changed:
                self.capturer = None
                self._changed.notify_all()

    def _wait(self, is_over: Callable[[], bool], holder: Callable[[], int], purpose: str) -> None:
        def attempt(seconds: float) -> bool:
            with self._changed:
                return self._changed.wait_for(is_over, seconds)

        waits.wait(attempt, holder, purpose)


gates: dict[int, Gate] = {}


def gate(device: int) -> Gate:
    return gates.get(device) or gates.setdefault(device, Gate())
