"""Gives each thread a lane: its own CUDA graphs, with their memory pools and step counters.

A finished thread's lane passes to the next new thread once its outputs are dead, so that a thread per
request still replays graphs. A lane that nobody takes is freed.
"""

from __future__ import annotations

import atexit
import queue
import threading
import time
import weakref
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch

from torchfix_fx.hook import ThreadLocal
from torchfix_fx.isolation import forks, threads, waits
from torchfix_fx.patches.cuda.gates import gate

IDLE_SECONDS = 2.0


class Steps:
    """The two counters by which torch tells that earlier outputs may be overwritten."""

    generation = 0
    mark_step_counter = 0


class Lane:
    def __init__(self) -> None:
        self.tree_manager_containers: dict[int, Any] = {}
        self.tree_manager_locks: dict[int, Any] = defaultdict(threading.Lock)
        self.functions: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.seeds: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.steps = Steps()
        self.ran_forward = self.is_of_main_thread = False
        self.turns = 0  # How often its thread has followed another lane's call.
        self.idle_since: float | None = None

    def managers(self) -> list[Any]:
        return [each.tree_manager for each in self.tree_manager_containers.values() if each.tree_manager]

    def is_free(self) -> bool:
        """Replayed outputs don't own their memory, so the lane has to outlive them."""
        nodes = (manager.current_node for manager in self.managers())
        return self.idle_since is not None and all(
            node is None or node.all_outputs_are_dead() for node in nodes
        )


class _Lease:
    """Lives in its thread's locals, and so ends with the thread."""

    def __init__(self, lane: Lane, wake_up: queue.SimpleQueue[None]) -> None:
        self.lane, self.wake_up, self.clock = lane, wake_up, time.monotonic

    def __del__(self) -> None:
        self.lane.idle_since = self.clock()
        self.wake_up.put(None)


class _Thread(ThreadLocal):
    lane: Lane | None = None

    def __init__(self) -> None:
        self.steps = Steps()


class Lanes:
    def __init__(self) -> None:
        self.all: list[Lane] = []
        self._thread, self._lock = _Thread(), forks.new_lock()
        self._home: Lane | None = None  # The one lane whose backward may run on autograd's threads.
        self._janitor: threading.Thread | None = None
        self._wake_up: queue.SimpleQueue[None] = queue.SimpleQueue()

    def current(self) -> Lane:
        return self._thread.lane or self._borrowed() or self._take()

    def peek(self) -> Lane | None:
        return self._thread.lane or self._borrowed()

    def steps(self) -> Steps:
        return (self._thread.lane or self._borrowed() or self._thread).steps

    def needs_own_backward(self) -> bool:
        return bool(self.all) and (self._home is None or self._thread.lane is not self._home)

    def free_idle(self, seconds: float = 0.0) -> None:
        with self._lock:
            cutoff = time.monotonic() - seconds
            stale = [lane for lane in self.all if lane.is_free() and (lane.idle_since or 0) <= cutoff]
            self.all = [lane for lane in self.all if lane not in stale]
            self._home = None if self._home in stale else self._home
        for lane in stale:
            for manager in lane.managers():
                with gate(manager.device_index).passing():
                    manager.shutdown()
            lane.functions.clear()
            lane.tree_manager_containers.clear()

    def _borrowed(self) -> Lane | None:
        in_backward = torch._C._current_graph_task_id() != -1
        return self._home if in_backward and torch._C._is_multithreading_enabled() else None

    def _take(self) -> Lane:
        with self._lock:
            lane = next((lane for lane in self.all if lane.is_free()), None) or Lane()
            if lane not in self.all:
                self.all.append(lane)
            lane.idle_since, lane.steps, lane.ran_forward, lane.turns = None, self._thread.steps, False, 0
            lane.is_of_main_thread, self._home = threads.on_main_thread(), self._home or lane
            if self._janitor is None and not threads.on_main_thread():
                self._janitor = threading.Thread(target=self._tidy, name="torchfix-fx lanes", daemon=True)
                self._janitor.start()
                atexit.register(self._stop_janitor, self._janitor)
        vars(self._thread).update(lane=lane, lease=_Lease(lane, self._wake_up))
        for manager in lane.managers():
            torch.cuda.synchronize(manager.device_index)  # The last thread's stream may still be reading.
            manager.running_forwards_with_pending_backwards, manager.current_gen = False, None
        return lane

    def _tidy(self) -> None:
        while self._janitor is not None:
            any_idle = any(lane.idle_since is not None for lane in self.all)
            with suppress(queue.Empty):
                self._wake_up.get(timeout=IDLE_SECONDS / 4 if any_idle else None)
            self.free_idle(IDLE_SECONDS)

    def _stop_janitor(self, janitor: threading.Thread) -> None:
        self._janitor = None
        self._wake_up.put(None)
        janitor.join(waits.PATIENCE_SECONDS)
