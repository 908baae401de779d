"""Faults that only show on a CUDA device."""

from __future__ import annotations

import copy
import ctypes
import gc
import logging
import os
import threading
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import torch

import torchfix_fx
from torchfix_fx import environment
from torchfix_fx.check.harness import (
    Pause,
    Task,
    beside,
    expect,
    expect_close,
    in_parallel,
    library,
    needs,
    scenario,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.symptoms import CAPTURE, HANG, NO_GRAPH_TREES, WRONG_VALUES

GROUP = "gpu"

UNPATCHED = not torch.__version__.startswith("2.11.")
# Which of these a shared tree of graphs gives depends on the release, and on the thread that gets there first.
SHARED_GRAPHS = f"{NO_GRAPH_TREES}|{WRONG_VALUES}|{CAPTURE}|overwritten by a subsequent run"
graphs_scenario = scenario("cuda-graphs", gpu=True, limit=UNPATCHED, symptom=SHARED_GRAPHS)


def count_replays() -> list[int]:
    """A list that gains the calling thread's id at each replay of a CUDA graph."""
    replays, stock_replay = list[int](), torch.cuda.CUDAGraph.replay

    def replay(graph: Any) -> None:
        replays.append(threading.get_ident())
        stock_replay(graph)

    torch.cuda.CUDAGraph.replay = replay
    return replays


def _formula(x: Any) -> Any:
    return (x @ x).sin() + 1


def _in_two_graphs(x: Any) -> Any:
    y = _formula(x)
    torch._dynamo.graph_break()
    return y * x.cos()


def _graphed(function: Any = _formula) -> Any:
    return torch.compile(function, mode="reduce-overhead")


def _serve(compiled: Any, calls: int, function: Any = _formula, own_stream: bool = False) -> None:
    with torch.cuda.stream(torch.cuda.Stream()) if own_stream else nullcontext():
        for _ in range(calls):
            x = torch.randn(64, 64, device="cuda")
            expect_close(compiled(x), function(x), 1e-2)


def _expect_replays(replays: list[int], least: int) -> None:
    expect(len(replays) >= least, f"only {len(replays)} replays")


@scenario("autograd-thread", gpu=True, symptom=HANG)
def first_backward_during_flex_attention_compile() -> None:
    from torch.nn.attention.flex_attention import flex_attention

    def attend(pause: Pause) -> None:
        scale = torch.compiler.assume_constant_result(lambda: (pause(), 1.0)[1])
        q = torch.randn(1, 2, 128, 64, device="cuda", requires_grad=True)
        out = torch.compile(lambda q: flex_attention(q * scale(), q, q))(q)
        expect_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q), 2e-2)

    torch._inductor.config.force_disable_caches = True
    x = torch.randn(64, device="cuda", requires_grad=True)
    loss = torch.compile(lambda x: x.sin().sum())(x)
    with beside(attend):
        backward = Task(loss.backward)
        backward.wait_until_inside("_engine_run_backward")
    backward.result()
    expect_close(x.grad, x.cos())


@scenario("backward-once", gpu=True, symptom=HANG)
def backward_during_backward_compile() -> None:
    def first_backward(pause: Pause) -> None:
        backend = activities.aot_backend(lambda graph, inputs: (pause(), graph.forward)[1])
        torch.compile(lambda x: x.sin().sum(), backend=backend)(x.clone()).backward()

    x = torch.randn(8, device="cuda", requires_grad=True)
    with beside(first_backward):
        expect_close(Task(torch.autograd.grad, x.exp().sum(), x).result(10)[0], x.exp())


@scenario(gpu=True)
def backward_sees_the_callers_settings() -> None:
    x, seen = torch.randn(8, device="cuda", requires_grad=True), list[int]()
    y = x.sin()
    y.register_hook(lambda _: seen.append(torch._dynamo.config.cache_size_limit))
    with torch._dynamo.config.patch(cache_size_limit=77):
        y.sum().backward()
    expect(seen == [77], f"the backward saw {seen}")


@graphs_scenario
def graphs_first_called_from_workers() -> None:
    compiled, replays = _graphed(), count_replays()
    in_parallel(lambda index: _serve(compiled, 50, own_stream=index % 2 == 1), 4, 200)
    _expect_replays(replays, 4 * 48)


@graphs_scenario
def graphs_keep_each_threads_outputs() -> None:
    def hold_output(pause: Pause) -> None:
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            out = compiled(x)
        pause()
        expect_close(out, _formula(x), 1e-2)

    compiled, replays, x = _graphed(), count_replays(), torch.randn(64, 64, device="cuda")
    _serve(compiled, 3)
    with beside(hold_output):
        torch.compiler.cudagraph_mark_step_begin()
        _serve(compiled, 3)
    _expect_replays(replays, 7)


@graphs_scenario
def graphs_with_breaks_on_workers() -> None:
    compiled, replays = _graphed(_in_two_graphs), count_replays()
    in_parallel(lambda _: _serve(compiled, 50, _in_two_graphs), 4, 200)
    _expect_replays(replays, 4 * 2 * 48)


@graphs_scenario
def graphs_train_on_workers() -> None:
    def train(index: int) -> None:
        replica, reference = copy.deepcopy(model), copy.deepcopy(model)
        with torch.cuda.stream(torch.cuda.Stream()) if index % 2 else nullcontext():
            torch.cuda.synchronize()
            for _ in range(20):
                x = torch.randn(16, 64, device="cuda")
                for each, run in ((replica, compiled), (reference, loss)):
                    each.zero_grad()
                    run(each, x).backward()
                expect_close(replica[0].weight.grad, reference[0].weight.grad, 1e-3)

    def loss(model: Any, x: Any) -> Any:
        return model(x).square().sum()

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8)).cuda()
    compiled, replays = _graphed(loss), count_replays()
    in_parallel(train, 4, 200)
    _expect_replays(replays, 4 * 2 * 17)


@graphs_scenario
def graphs_with_a_thread_per_request() -> None:
    def convolve(x: Any) -> Any:
        return torch.conv2d(_formula(x).view(1, 4, 32, 32), kernel).relu()

    kernel, replays = torch.randn(4, 4, 3, 3, device="cuda") / 6, count_replays()
    compiled = _graphed(convolve)
    _serve(compiled, 1, convolve)
    for _ in range(20):
        in_parallel(lambda _: _serve(compiled, 1, convolve, own_stream=True), 3, 200)
    _expect_replays(replays, 50)


@graphs_scenario
def finished_thread_frees_its_graphs() -> None:
    def reserved() -> int:
        gc.collect()
        torch.cuda.empty_cache()
        return int(torch.cuda.memory_reserved())

    def request() -> Any:
        for _ in range(3):
            out = compiled(x)
        return out

    compiled, x = _graphed(lambda x: x.sin() + 1), torch.randn(2**24, device="cuda")
    request()
    before, output = reserved(), Task(request).result()
    Task(lambda: [compiled(-x).sum() for _ in range(3)]).result()
    reserved()
    expect_close(output, x.sin() + 1)  # It outlives its thread.
    del output
    expect(reserved() <= before, f"{(reserved() - before) >> 20} MiB stay reserved")


@graphs_scenario
def capture_survives_other_threads_work() -> None:
    @torch.library.custom_op("torchfix_fx::pause_capture", mutates_args=(), schema="(Tensor x) -> Tensor")
    def pause_capture(x: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            pauses[0]()
        return x.clone()

    def record(pause: Pause) -> None:
        pauses.append(pause)
        _serve(compiled, 4)

    pause_capture.register_fake(torch.empty_like)
    compiled, pauses, replays = _graphed(lambda x: _formula(pause_capture(x))), list[Pause](), count_replays()
    with beside(record):
        for _ in range(40):  # More than torch's pool of streams.
            _serve(_formula, 1, own_stream=True)
        synchronizing = Task(torch.cuda.synchronize)
        synchronizing.wait_until_inside("wait")
    synchronizing.result()
    _expect_replays(replays, 3)


@graphs_scenario
def random_graphs_on_workers() -> None:
    def draw(_: int) -> list[float]:
        return [compiled(torch.zeros(4, device="cuda"))[0].item() for _ in range(30)]

    compiled, replays = _graphed(lambda x: x + torch.rand_like(x)), count_replays()
    draws = [value for values in in_parallel(draw, 3, 200) for value in values[3:]]
    expect(len(set(draws)) > 0.9 * len(draws), "the threads drew the same numbers")
    _expect_replays(replays, 3 * 27)


@graphs_scenario
def dropout_training_keeps_its_graphs() -> None:
    def train(_: int) -> list[bytes]:
        masks = []
        with torch.cuda.stream(torch.cuda.Stream()):
            weight = torch.ones(256, device="cuda", requires_grad=True)
            for _ in range(30):
                weight.grad = None
                out = compiled(weight)
                mask = out.detach().clone()
                out.sum().backward()
                expect(torch.equal(weight.grad, mask), "the gradient is that of another mask")
                masks.append(bytes(mask.int().tolist()))
                torch.rand(4, device="cuda")  # This raises while another thread's capture has the generator.
        return masks

    compiled, replays = _graphed(lambda x: torch.nn.functional.dropout(x, 0.5)), count_replays()
    masks = [mask for masks in in_parallel(train, 3, 200) for mask in masks]
    expect(len(set(masks)) == len(masks), "masks repeat")
    _expect_replays(replays, 3 * 2 * 27)


@graphs_scenario
def seeded_graph_on_a_worker_draws_as_without_graphs() -> None:
    def draws(compiled: Any) -> Any:
        compiled(x)
        torch.manual_seed(0)
        return torch.stack([compiled(x).clone() for _ in range(6)])

    x, replays = torch.ones(64, device="cuda"), count_replays()
    plain, graphed = (
        torch.compile(lambda x: x + torch.rand_like(x)),
        _graphed(lambda x: x + torch.rand_like(x)),
    )
    import_module("torch._inductor.cudagraph_trees")
    expect(torch.equal(Task(draws, graphed).result(200), draws(plain)), "the graph drew other numbers")
    _expect_replays(replays, 6)


@graphs_scenario
def generate_on_a_thread_for_each_turn() -> None:
    transformers = library("transformers")

    def generate(prompt: Any, **options: Any) -> Any:
        return model.generate(prompt, max_new_tokens=8, min_new_tokens=8, do_sample=False, **options).tolist()

    torch.manual_seed(0)
    size = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**size, num_hidden_layers=1, initializer_range=0.5)
    model, replays = transformers.LlamaForCausalLM(config).cuda().eval(), count_replays()
    for prompt in torch.randint(3, 64, (4, 1, 5), device="cuda"):
        turn = Task(partial(generate, prompt, cache_implementation="static"))
        expect(turn.result(200) == generate(prompt), "a turn gave other tokens")
    _expect_replays(replays, 4 * 5)


@scenario("cuda-captures", gpu=True, limit=UNPATCHED, symptom=CAPTURE)
def own_capture_survives_other_threads_work() -> None:
    def record(pause: Pause) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x + 1
            pause()
        graph.replay()
        expect_close(y, x + 1)

    x = torch.ones(64, device="cuda")
    with beside(record):
        expect(torch.ones(2**22).cuda()[-1].item() == 1, "the upload went wrong")
        waiting = [Task(torch.cuda.synchronize), Task(record, bool)]
        for task in waiting:
            task.wait_until_inside("wait")
    for task in waiting:
        task.result()


@scenario("cuda-captures", gpu=True, limit=UNPATCHED, symptom=CAPTURE)
def direct_capture_survives_device_wide_calls() -> None:
    def record(pause: Pause) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            y = x + 1
            pause()
            graph.capture_end()
        graph.replay()
        expect_close(y, x + 1)

    x = torch.ones(64, device="cuda")
    empty_cache = getattr(getattr(torch, "accelerator", None), "empty_cache", torch.cuda.empty_cache)
    with beside(record):
        waiting = [Task(torch.cuda.synchronize), Task(empty_cache)]
        for task in waiting:
            task.wait_until_inside("wait")
            expect(task.thread.is_alive(), "a device-wide call ran during the capture")
    for task in waiting:
        task.result()


@scenario("cuda-context", gpu=True, limit=UNPATCHED, symptom="no current context")
def new_thread_has_a_cuda_context() -> None:
    def context_inside(block: Any) -> int | None:
        context = ctypes.c_void_p()
        with block(0):
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    needs(torch.version.cuda, "CUDA driver")
    torch.ones(1, device="cuda:0")
    device_index = getattr(getattr(torch, "accelerator", None), "device_index", torch.cuda.device)
    for block in (torch.cuda.device, device_index):
        expect(Task(context_inside, block).result() == context_inside(block), "no current context")


def _as_on_other_releases() -> list[str]:
    """Turn off the patches that only torch 2.11 gets. Returns a list that gains the package's warnings."""

    def note(record: logging.LogRecord) -> bool:
        warnings.append(record.getMessage())
        return True

    warnings = list[str]()
    logging.getLogger("torchfix_fx").addFilter(note)
    if not environment.switched_off():
        torchfix_fx.revert()
        os.environ["TORCHFIX_FX_DISABLE"] = "cuda-context,cuda-captures,cuda-graphs"
        torchfix_fx.apply()
    return warnings


def _train(compiled: Any, steps: int) -> None:
    for _ in range(steps):
        x = torch.randn(64, 64, device="cuda").div(8).requires_grad_()
        gradients = [torch.autograd.grad(run(x).sum(), x)[0].clone() for run in (compiled, _in_two_graphs)]
        expect_close(gradients[0], gradients[1], 1e-2)


@scenario("cuda-graphs-warning", gpu=True, symptom="0 warnings")
def second_thread_with_graphs_is_warned() -> None:
    warnings, compiled = _as_on_other_releases(), _graphed(_in_two_graphs)
    _train(compiled, 3)
    _serve(compiled, 3, _in_two_graphs)
    expect(not warnings, f"one thread alone got {warnings}")
    for _ in range(2):
        Task(_serve, compiled, 1, _in_two_graphs).result()
    expect(len(warnings) == 1 and "second thread" in warnings[0], f"{len(warnings)} warnings")


@scenario("graphs-on-one-thread", gpu=True, symptom=f"{SHARED_GRAPHS}|threads replayed")
def graphs_stay_with_their_first_thread() -> None:
    def work(steps: int) -> None:
        _train(compiled, steps)
        _serve(compiled, steps, _in_two_graphs)

    def first_user(pause: Pause) -> None:
        work(4)
        out = compiled(x)
        pause()
        expect_close(out, _in_two_graphs(x), 1e-2)
        del out
        work(50)

    def other_user(_: int) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        work(50)

    warnings, compiled, replays = _as_on_other_releases(), _graphed(_in_two_graphs), count_replays()
    x = torch.randn(64, 64, device="cuda")
    import_module("torch._inductor.cudagraph_trees")
    with beside(first_user) as finish:
        other_user(0)
        others = Task(in_parallel, other_user, 3)
        finish()
        others.result()
    _expect_replays(replays, 50 * 6)
    expect(len(set(replays)) == 1 and not warnings, f"{len(set(replays))} threads replayed, with {warnings}")


@scenario(gpu=True, limit=True, symptom="lazy wrapper should be called at most once")
def first_linalg_calls_at_once() -> None:
    matrix = torch.eye(4, device="cuda") * 2
    for inverse in in_parallel(lambda _: torch.linalg.inv(matrix), 8):
        expect_close(inverse, matrix / 4)


@scenario(gpu=True, limit=True, symptom=CAPTURE)
def cudnn_search_during_a_capture() -> None:
    def record(pause: Pause) -> None:
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            x.sin()
            pause()

    x, kernel = torch.randn(2, 8, 32, 32, device="cuda"), torch.randn(8, 8, 3, 3, device="cuda")
    torch.backends.cudnn.benchmark = True
    torch.conv2d(x[:1], kernel)
    with beside(record):
        torch.conv2d(x, kernel)  # This shape is new to this thread.
