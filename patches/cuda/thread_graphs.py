"""Gives each thread its own CUDA graphs, with their memory pools and step counters.

Guarantees: a finished thread's graphs pass to the next new thread once their outputs are dead, so that a thread
    per request still replays graphs. Graphs that nobody takes are freed.
Locks: the mutex, for the list. Freeing shares each device's capture lock.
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

from torchfix_fx.isolation import progress, threads
from torchfix_fx.native import ThreadLocal, mutex
from torchfix_fx.patches.cuda.capture_locks import capture_lock

IDLE_SECONDS = 2.0


class StepCounters:
    """The two counters by which torch tells that earlier outputs may be overwritten."""

    generation = 0
    mark_step_counter = 0


class ThreadGraphs:
    def __init__(self) -> None:
        self.tree_manager_containers: dict[int, Any] = {}
        self.tree_manager_locks: dict[int, Any] = defaultdict(threading.Lock)
        self.functions: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.seeds: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.steps = StepCounters()
        self.ran_forward = self.is_of_main_thread = False
        self.turns = 0  # How often its thread has followed another thread's call.
        self.idle_since: float | None = None

    def managers(self) -> list[Any]:
        return [each.tree_manager for each in self.tree_manager_containers.values() if each.tree_manager]

    def is_free(self) -> bool:
        """Replayed outputs don't own their memory, so the graphs have to outlive them."""
        nodes = (manager.current_node for manager in self.managers())
        return self.idle_since is not None and all(
            node is None or node.all_outputs_are_dead() for node in nodes
        )


class _Ownership:
    """Lives in its thread's locals, and so ends with the thread."""

    def __init__(self, graphs: ThreadGraphs, wake_up: queue.SimpleQueue[None]) -> None:
        self.graphs, self.wake_up, self.clock = graphs, wake_up, time.monotonic

    def __del__(self) -> None:
        self.graphs.idle_since = self.clock()
        self.wake_up.put(None)


class _Thread(ThreadLocal):
    graphs: ThreadGraphs | None = None

    def __init__(self) -> None:
        self.steps = StepCounters()


class AllGraphs:
    def __init__(self) -> None:
        self.all: list[ThreadGraphs] = []
        self._thread = _Thread()
        self._home: ThreadGraphs | None = None  # The only ones whose backward may run on autograd's threads.
        self._cleaner: threading.Thread | None = None
        self._wake_up: queue.SimpleQueue[None] = queue.SimpleQueue()

    def current(self) -> ThreadGraphs:
        return self._thread.graphs or self._of_backward_caller() or self._take()

    def peek(self) -> ThreadGraphs | None:
        return self._thread.graphs or self._of_backward_caller()

    def steps(self) -> StepCounters:
        return (self._thread.graphs or self._of_backward_caller() or self._thread).steps

    def needs_own_backward(self) -> bool:
        return bool(self.all) and (self._home is None or self._thread.graphs is not self._home)

    def free_idle(self, seconds: float = 0.0) -> None:
        with mutex:
            cutoff = time.monotonic() - seconds
            stale = [graphs for graphs in self.all if graphs.is_free() and (graphs.idle_since or 0) <= cutoff]
            self.all = [graphs for graphs in self.all if graphs not in stale]
            self._home = None if self._home in stale else self._home
        for graphs in stale:
            for manager in graphs.managers():
                with capture_lock(manager.device_index).shared():
                    manager.shutdown()
            graphs.functions.clear()
            graphs.tree_manager_containers.clear()

    def _of_backward_caller(self) -> ThreadGraphs | None:
        in_backward = torch._C._current_graph_task_id() != -1
        return self._home if in_backward and torch._C._is_multithreading_enabled() else None

    def _take(self) -> ThreadGraphs:
        with mutex:
            graphs = next((graphs for graphs in self.all if graphs.is_free()), None) or ThreadGraphs()
            if graphs not in self.all:
                self.all.append(graphs)
            graphs.idle_since, graphs.steps, graphs.ran_forward, graphs.turns = (
                None,
                self._thread.steps,
                False,
                0,
            )
            graphs.is_of_main_thread, self._home = threads.on_main_thread(), self._home or graphs
            cleaner = None
            if self._cleaner is None and not threads.on_main_thread():
                cleaner = self._cleaner = threading.Thread(
                    target=self._tidy, name="torchfix-fx graphs", daemon=True
                )
        if cleaner is not None:
            cleaner.start()
            atexit.register(self._stop_cleaner, cleaner)
        vars(self._thread).update(graphs=graphs, ownership=_Ownership(graphs, self._wake_up))
        for manager in graphs.managers():
            torch.cuda.synchronize(manager.device_index)  # The last thread's stream may still be reading.
            manager.running_forwards_with_pending_backwards, manager.current_gen = False, None
        return graphs

    def _tidy(self) -> None:
        while self._cleaner is not None:
            any_idle = any(graphs.idle_since is not None for graphs in self.all)
            with suppress(queue.Empty):
                self._wake_up.get(timeout=IDLE_SECONDS / 4 if any_idle else None)
            self.free_idle(IDLE_SECONDS)

    def _stop_cleaner(self, cleaner: threading.Thread) -> None:
        self._cleaner = None
        self._wake_up.put(None)
        cleaner.join(progress.PATIENCE_SECONDS)
