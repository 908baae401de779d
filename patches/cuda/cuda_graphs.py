"""Makes mode="reduce-overhead" right from any thread, by giving each its own CUDA graphs.

Symptom: a bare AssertionError on worker threads or, after a warm-up on the main thread, wrong values.
Cause: the graph trees exist only for the thread that imported them, and a recorded graph has one set of
    input and output buffers, and one step counter, for all its callers.
Upstream: https://github.com/pytorch/pytorch/issues/123177
Remove: when torch records graphs per thread.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Return, Target, for_the_program
from torchfix_fx.editing.edits import SET
from torchfix_fx.isolation import compiling_threads, threads
from torchfix_fx.log import warn_once
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.cuda import capture as cuda_capture
from torchfix_fx.patches.cuda import graph_users
from torchfix_fx.patches.cuda.capture_locks import by_device, capture_lock
from torchfix_fx.patches.cuda.needs import Needs, Seeds
from torchfix_fx.patches.cuda.thread_graphs import AllGraphs, ThreadGraphs

TREES, OUTPUT, EVAL_FRAME = (
    "torch._inductor.cudagraph_trees",
    "torch._inductor.output_code",
    "torch._dynamo.eval_frame",
)
EFFECTS = [
    "Once a worker runs a graph, keeps one thread of its own, which frees the graphs of finished threads.",
    "Loads libcuda with ctypes, to create a stream for captures.",
]


class _Thread(ThreadLocal):
    spare_generator = True  # For the capture that this thread is about to make.
    works_for_main = False  # So does autograd's device thread, in the main thread's backward.
    seeds: Seeds | None = None  # For the graph that it is running.

    def __init__(self) -> None:
        self.warmed: weakref.WeakSet[_Model] = weakref.WeakSet()


_thread = _Thread()


def _may_have_neighbours() -> bool:
    """A worker's capture has to allow for a main thread that only runs eager code."""
    return compiling_threads.more_than_one or not _thread.works_for_main


class _Model:
    """Inductor's code for one graph, which notes what it needs and which threads have run it."""

    def __init__(self, code: Callable[[Any], Any], device: int) -> None:
        self.code, self.device, self.needs = code, device, Needs()

    def __call__(self, inputs: Any) -> Any:
        is_capturing = torch.cuda.is_current_stream_capturing()
        if not is_capturing:
            _thread.warmed.add(self)
        if _thread.seeds is not None:
            return _thread.seeds.supply_to(self.code, inputs)
        if is_capturing or self.needs.known or not _may_have_neighbours():
            return self.code(inputs)
        return self.needs.learn(self.code, inputs, self.device)


class _Graphed:
    """One compiled graph: it runs through the calling thread's own recording of it."""

    last_used: ThreadGraphs | None = None

    def __init__(
        self, all_graphs: AllGraphs, model: _Model, is_backward: bool, record: Callable[[Any], Any]
    ) -> None:
        self.all_graphs, self.model, self.is_backward, self.record = all_graphs, model, is_backward, record

    def __call__(self, inputs: Any) -> Any:
        graphs = self.all_graphs.current()
        _thread.works_for_main = graphs.is_of_main_thread
        if graphs is not _Graphed.last_used:
            _Graphed.last_used, graphs.turns = graphs, graphs.turns + 1
        if not self.is_backward:
            graphs.ran_forward = True
        elif not graphs.ran_forward:
            return self._without_graph(inputs, "its forward ran on another thread")
        needs = self.model.needs
        if graphs.turns > 1 and needs.generator:
            return self._without_graph(inputs, "one of its operators draws while other threads run graphs")
        if self not in graphs.functions:
            graphs.functions[self] = self.record(inputs)
        if needs.generator or not needs.seed_counts:
            return graphs.functions[self](inputs)
        if self not in graphs.seeds:
            graphs.seeds[self] = Seeds(needs.seed_counts, self.model.device)
        try:
            _thread.seeds = graphs.seeds[self]
            _thread.seeds.draw()
            return graphs.functions[self](inputs)
        finally:
            _thread.seeds = None

    def _without_graph(self, inputs: Any, reason: str) -> Any:
        warn_once(f"running compiled code without CUDA graphs, because {reason}.")
        if self.is_backward:
            _OwnManager(self.model.device).set_to_running_backward()
        return self.model.code(inputs)


class _OwnManager:
    """For code that looks a manager up once, at compile time, and then calls it from any thread."""

    def __init__(self, device: int, create_if_none_exists: bool = False) -> None:
        self.device = device

    def set_to_running_backward(self) -> None:
        if manager := sys.modules[TREES].get_manager(self.device, create_if_none_exists=False):
            manager.set_to_running_backward()


def apply(edits: Edits) -> None:
    all_graphs = AllGraphs()
    _route_to_own_graphs(edits, all_graphs)
    _count_steps_per_thread(edits, all_graphs)
    _protect_captures(edits)
    _free_graphs_with_the_cache(edits, all_graphs)
    graph_users.each_has_its_own = True
    edits.note("", SET, lambda: setattr(graph_users, "each_has_its_own", False))


def _route_to_own_graphs(edits: Edits, all_graphs: AllGraphs) -> None:
    trees = sys.modules[TREES]
    stock_graphify, stock_reset = trees.cudagraphify_impl, trees.reset_cudagraph_trees

    @edits.replace(trees, "get_obj")
    def get_obj(local: Any, attr_name: str) -> Any:
        return getattr(all_graphs.current(), attr_name)

    @edits.replace(trees, "cudagraphify_impl")
    def cudagraphify_impl(code: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        model = _Model(code, kwargs["device_index"])
        return _Graphed(
            all_graphs,
            model,
            kwargs["is_backward"],
            lambda first: stock_graphify(model, first, *args, **kwargs),
        )

    @edits.replace(trees, "reset_cudagraph_trees")
    def reset_cudagraph_trees() -> None:
        all_graphs.free_idle()
        if all_graphs.peek() is not None:
            stock_reset()

    edits.redirect(
        sys.modules[OUTPUT].maybe_handle_backward_generation, {f"{TREES}.get_manager": _OwnManager}
    )
    edits.register(threads.needs_own_backward, all_graphs.needs_own_backward)


def _count_steps_per_thread(edits: Edits, all_graphs: AllGraphs) -> None:
    class OwnSteps:
        MarkStepBox = GenerationTracker = property(lambda _: all_graphs.steps())

    eval_frame = sys.modules[EVAL_FRAME]
    stock_begin_call = eval_frame.install_generation_tagging_init
    edits.redirect_in_module(sys.modules[TREES], OwnSteps(), "MarkStepBox", "GenerationTracker")

    @edits.replace(eval_frame, "install_generation_tagging_init")
    def begin_call() -> None:
        all_graphs.steps().generation += 1
        stock_begin_call()


def _protect_captures(edits: Edits) -> None:
    trees = sys.modules[TREES]
    manager = trees.CUDAGraphTreeManager
    stock_init, stock_warm_up, stock_record = manager.__init__, manager.run_eager, manager.record_function

    def spares_generator() -> bool:
        return _thread.spare_generator and _may_have_neighbours()

    def capture(graph: Any, **options: Any) -> Any:
        return cuda_capture.capture(graph, spares_generator(), **options)

    def preserve_rng_state() -> Any:
        """After a capture that can't draw, a rewind would only take back other threads' draws."""
        return nullcontext() if spares_generator() else trees.preserve_rng_state()

    edits.redirect(
        stock_init, {"torch.cuda.graph": capture, "torch.cuda.Stream": cuda_capture.private_stream}
    )
    edits.redirect(
        trees.CUDAGraphNode._record, {"torch.cuda.graph": capture, "preserve_rng_state": preserve_rng_state}
    )

    @edits.replace(manager, "__init__")
    def init(self: Any, device_index: int) -> None:
        _thread.spare_generator = True
        with capture_lock(device_index).recording():
            stock_init(self, device_index)

    @edits.replace(manager, "run_eager")
    def run_eager(self: Any, new_inputs: Any, function_id: Any) -> Any:
        with capture_lock(self.device_index).recording():
            return stock_warm_up(self, new_inputs, function_id)

    @edits.replace(manager, "record_function")
    def record_function(self: Any, new_inputs: Any, function_id: Any) -> Any:
        model = self.ids_to_funcs[function_id].model
        needs = model.needs if isinstance(model, _Model) else Needs()
        if needs.known and model not in _thread.warmed:  # Another thread did the warm-up.
            if needs.cudnn and torch.backends.cudnn.benchmark:  # Each thread times its own algorithms.
                return for_the_program(self.run_eager, new_inputs, function_id)
            _create_library_handles(self.device_index, needs)
        draws = needs.generator or (needs.seed_counts and _thread.seeds is None)
        _thread.spare_generator = needs.known and not draws
        with capture_lock(self.device_index).recording():
            return stock_record(self, new_inputs, function_id)


def _create_library_handles(device: int, needs: Needs) -> None:
    """A thread makes its cuBLAS and cuDNN handles at first use, which is not allowed during a capture."""
    with torch.cuda.device(device):
        one = torch.ones(1, 1, 1, 1, device="cuda")  # Gives the thread a context; cuBLAS warns without one.
        torch.cuda.current_blas_handle()
        if needs.cudnn:
            torch.conv2d(one, one)


def _free_graphs_with_the_cache(edits: Edits, all_graphs: AllGraphs) -> None:
    def free_idle_graphs() -> AroundHook:
        if not any(each.is_capturing_here() for each in list(by_device.values())):
            all_graphs.free_idle()
        elif len(all_graphs.all) > 1:
            # A capture has just dropped every cuBLAS workspace, which others may still use.
            return Return(None)
        yield
        return None

    edits.surround(torch.cuda.empty_cache)(free_idle_graphs)
    edits.surround(torch.accelerator.empty_cache)(free_idle_graphs)


TARGETS = [
    Target(f"{TREES}:get_obj", "local, attr_name"),
    Target(f"{TREES}:cudagraphify_impl", "model, inputs, static_input_idxs, args, kwargs"),
    Target(f"{TREES}:reset_cudagraph_trees", ""),
    Target(f"{TREES}:CUDAGraphNode._record", "self, model, inputs"),
    Target(f"{TREES}:CUDAGraphTreeManager.__init__", "self, device_index"),
    Target(f"{TREES}:CUDAGraphTreeManager.run_eager", "self, new_inputs, function_id"),
    Target(f"{TREES}:CUDAGraphTreeManager.record_function", "self, new_inputs, function_id"),
    Target(f"{OUTPUT}:maybe_handle_backward_generation", "compiled_graph, boxed_forward_device_index"),
    Target(f"{EVAL_FRAME}:install_generation_tagging_init", ""),
    Target("torch.cuda:empty_cache", ""),
    Target("torch.accelerator:empty_cache", ""),
]
