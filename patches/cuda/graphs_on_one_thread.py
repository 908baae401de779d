"""Leaves CUDA graphs to the first thread that runs one. Other threads run the same compiled code without graphs.

Symptom: with mode="reduce-overhead", a bare AssertionError on worker threads, or another thread's outputs.
Cause: see `cuda-graphs`, which applies only to the releases on which it has been run on a GPU.
Upstream: https://github.com/pytorch/pytorch/issues/123177
Remove: when `cuda-graphs` covers every supported release.

It is opt-in because the other threads get slower. It changes nothing where `cuda-graphs` is applied.
"""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Return, Target, faults
from torchfix_fx.editing.edits import SET
from torchfix_fx.isolation import threads
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.cuda import graph_users
from torchfix_fx.patches.cuda.graph_users import FirstUser
from torchfix_fx.patches.dynamo import second_thread

TREES = "torch._inductor.cudagraph_trees"
EFFECTS = ["Once Inductor's CUDA graphs are imported, runs every backward pass on the calling thread."]


class _Steps(ThreadLocal):
    """The counters by which torch tells that earlier outputs may be overwritten. Other threads must not move them."""

    generation = 0
    mark_step_counter = 0

    def count_call(self) -> None:
        self.generation += 1


class _NoManager:
    """What a thread without graphs gets. A backward that it compiles keeps this, whichever thread runs it later."""

    def __init__(self, first: FirstUser, device: int) -> None:
        self.first, self.device = first, device

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        manager = self.first.is_here and sys.modules[TREES].get_manager(self.device, False)
        return getattr(manager, name) if manager else faults.nothing


def apply(edits: Edits) -> None:
    if not graph_users.each_has_its_own:
        first = FirstUser()
        _run_others_without_graphs(edits, first)
        _keep_others_from_the_trees(edits, first)
        _count_steps_per_thread(edits)


def _run_others_without_graphs(edits: Edits, first: FirstUser) -> None:
    @edits.surround(sys.modules[TREES].cudagraphify_impl)
    def choose_by_thread(model: Callable[[Any], Any]) -> AroundHook:
        graphed: Callable[[Any], Any] = yield

        def run(inputs: Any) -> Any:
            return graphed(inputs) if first.is_here or first.claim() else model(inputs)

        return Return(run)

    # Autograd's device thread can't tell whose backward it is running.
    edits.register(threads.needs_own_backward, lambda: True)


def _keep_others_from_the_trees(edits: Edits, first: FirstUser) -> None:
    trees = sys.modules[TREES]
    # Before torch 2.13 only the thread that imported the module has these, and it need not be the first user.
    tables = dict[str, object](tree_manager_containers={}, tree_manager_locks=defaultdict(threading.Lock))

    @edits.surround(trees.get_obj)
    def find_for_any_thread(attr_name: str) -> AroundHook:
        if attr_name in tables:
            return Return(tables[attr_name])
        yield
        return None

    @edits.surround(trees.get_manager)
    def hide_the_manager(device_index: int, create_if_none_exists: bool) -> AroundHook:
        if not first.is_here and not create_if_none_exists:
            return Return(_NoManager(first, device_index))
        yield
        return None

    def skip_on_other_threads() -> AroundHook:
        if not first.is_here:
            return Return(None)
        yield
        return None

    edits.surround(trees.reset_cudagraph_trees)(skip_on_other_threads)
    edits.surround(trees.CUDAGraphTreeManager.set_to_running_backward)(skip_on_other_threads)


def _count_steps_per_thread(edits: Edits) -> None:
    steps = _Steps()
    holder, count_call = SimpleNamespace(MarkStepBox=steps, GenerationTracker=steps), steps.count_call
    edits.redirect_in_module(sys.modules[TREES], holder, "MarkStepBox", "GenerationTracker")
    second_thread.listen(count_call)
    edits.note("", SET, partial(second_thread.stop_listening, count_call))


TARGETS = [
    Target(f"{TREES}:cudagraphify_impl", "model, inputs, static_input_idxs, args, kwargs"),
    Target(f"{TREES}:get_obj", "local, attr_name"),
    Target(f"{TREES}:get_container", "device_index"),
    Target(f"{TREES}:get_manager", "device_index, create_if_none_exists"),
    Target(f"{TREES}:reset_cudagraph_trees", ""),
    Target(f"{TREES}:CUDAGraphTreeManager.set_to_running_backward", "self"),
]
