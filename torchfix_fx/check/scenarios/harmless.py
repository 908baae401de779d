"""What works on stock torch, and has to keep working."""

from __future__ import annotations

import math
import random
import threading
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.fx import _symbolic_trace as fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from torchfix_fx.check.harness import (
    Backend,
    Pause,
    Task,
    beside,
    expect,
    expect_close,
    expect_error,
    idle_thread,
    library,
    needs,
    scenario,
    warm_call,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import Pausing, X, node_kinds

GROUP = "harmless"


@scenario()
def backend_waits_for_a_thread_that_traces() -> None:
    def backend(graph: Any, inputs: Any) -> Any:
        return Task(make_fx(lambda x: (x.sin() + 1,)), X).result()

    expect_close(torch.compile(lambda x: x.sin() + 1, backend=backend)(X), X.sin() + 1)


@scenario()
def trace_waits_for_a_thread_that_traces() -> None:
    inner = list[Any]()
    activities.symbolic_trace(lambda: inner.append(Task(torch.fx.symbolic_trace, lambda x: x + 1).result()))
    expect_close(inner[0](X), X + 1)


@scenario()
def trace_hands_its_proxies_to_a_thread() -> None:
    class Offloading(Pausing):
        def forward(self, x: Any) -> Any:
            return Task(lambda: self.layer(x) / math.sqrt(x.shape[0])).result()

    model = Offloading(bool)
    traced = torch.fx.symbolic_trace(model)
    expect("call_module" in node_kinds(traced), f"traced {node_kinds(traced)}")
    expect_close(traced(X), model(X))


@scenario()
def own_trace_sees_its_state() -> None:
    def look() -> None:
        torch.fx.symbolic_trace(lambda x: x + 1)
        expect(fx.is_fx_tracing(), "is_fx_tracing() is false after a nested trace")

    activities.symbolic_trace(look)
    Task(activities.symbolic_trace, look).result()
    with expect_error(ZeroDivisionError):
        torch.fx.symbolic_trace(lambda x: 1 / 0)
    expect(not fx.is_fx_tracing() and type(math.sqrt) is type(len), "a failed trace left its state behind")


@scenario()
def tracing_a_compiled_function_still_raises() -> None:
    compiled = torch.compile(lambda x: x.sin(), backend="eager")

    def trace() -> None:
        with expect_error(RuntimeError, "symbolically trace a dynamo-optimized function"):
            torch.fx.symbolic_trace(lambda x: compiled(x))

    trace()
    Task(trace).result()
    expect_close(compiled(X), X.sin())


@scenario()
def dynamo_folds_the_state_checks() -> None:
    def function(x: Any) -> Any:
        if fx.is_fx_tracing() or is_in_torch_dispatch_mode(False) or not torch.compiler.is_compiling():
            return x - 100
        return torch.vmap(torch.abs)(layer(x))  # It imports from torch.compiler as it runs.

    layer, backend = torch.nn.Linear(4, 4), Backend()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    expect_close(compiled(X), layer(X).abs())
    activities.symbolic_trace(bool)
    expect_close(Task(compiled, X).result(), layer(X).abs())
    backend.expect(compiles=1, runs=2)


@scenario()
def cond_inside_make_fx_and_export() -> None:
    class Branching(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    for graph in (make_fx(Branching())(X), torch.export.export(Branching(), (X,), strict=False).module()):
        expect_close(graph(X), X.sin())
        expect_close(graph(-X), X.cos())


@scenario()
def own_export_gets_its_builtins() -> None:
    needs(torch.__version__ >= "2.8", "tensor max in export")

    class Larger(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            expect(torch.compiler.is_compiling(), "is_compiling() is false in an export")
            return max(x.sum(), x.prod())

    expect_close(torch.export.export(Larger(), (X,), strict=False).module()(X), X.prod())


@scenario()
def replacing_a_guarded_function_recompiles() -> None:
    compiled = torch.compile(lambda x: x * math.sqrt(4), backend="eager")
    expect_close(compiled(X), X * 2)
    vars(math)["sqrt"] = lambda value: 7
    expect_close(compiled(X), X * 7)


def _seeded_draws_are_unmoved() -> None:
    def draws(function: Any) -> object:
        torch.manual_seed(1)
        random.seed(1)
        return function(X).tolist(), torch.rand(2).tolist(), random.random()

    def noisy(x: Any) -> Any:
        return x + torch.rand(4)

    idle_thread()
    backend = Backend("aot_eager", on_compile=lambda: (torch.rand(3), random.random()))
    expect(draws(torch.compile(noisy, backend=backend)) == draws(noisy), "the compile moved a seeded stream")
    backend.expect(compiles=1, runs=1)


@scenario()
def seeded_streams_beside_an_idle_thread() -> None:
    _seeded_draws_are_unmoved()


@scenario("random-streams")
def seeded_streams_with_random_streams_on() -> None:
    _seeded_draws_are_unmoved()


@scenario()
def compile_restores_its_own_settings() -> None:
    def meddle() -> None:
        torch.use_deterministic_algorithms(True)

    Task(torch.use_deterministic_algorithms, False).result()
    with beside(lambda pause: pause()):
        activities.compile_backend(meddle)
    expect(not torch.are_deterministic_algorithms_enabled(), "the backend's setting stays")


@scenario()
def mocked_setting_inside_a_patch_block() -> None:
    config = torch._dynamo.config
    config.repro_level = 20
    with config.patch(repro_level=30):
        with mock.patch.object(config, "repro_level", 40):
            expect(config.repro_level == 40, "the mock has no effect")
        expect(config.repro_level == 30, "the mock stays")
    with mock.patch.object(config, "repro_level", 50):
        expect(config.repro_level == 50, "the mock has no effect")
    expect(config.repro_level == 20, "the assignment was lost")


@scenario()
def warm_call_does_not_wait_for_a_compile() -> None:
    call = warm_call()
    with beside(activities.compile_backend):
        Task(call).result(5)


@scenario()
def fullgraph_limit_still_raises() -> None:
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False, fullgraph=True)
    Task(warm_call).result()
    warm_call(lambda x: x.cos())
    for size in range(2, 10):
        expect_close(compiled(torch.ones(size)), torch.full((size,), 2.0))
    errors = torch._dynamo.exc
    with expect_error((errors.Unsupported, getattr(errors, "FailOnRecompileLimitHit", errors.Unsupported))):
        compiled(torch.ones(10))


@scenario()
def fullgraph_without_frames_still_raises() -> None:
    needs(torch.__version__ >= "2.13", "error for a fullgraph call that compiles nothing")
    compiled = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)
    Task(warm_call).result()
    with expect_error(RuntimeError, "found no compiled frames"):
        activities.dispatch_mode(lambda: compiled(X))


@scenario()
def reset_forgets_compiled_code() -> None:
    backend = Backend()
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    for _ in range(2):
        expect_close(compiled(X), X + 1)
        torch._dynamo.reset()
    backend.expect(compiles=2, runs=2)


@scenario()
def seeded_streams_beside_a_busy_thread() -> None:
    def spin() -> None:
        while not done.wait(0.001):
            X.sin()

    done = threading.Event()
    busy = Task(spin)
    _seeded_draws_are_unmoved()
    done.set()
    busy.result()


@scenario()
def saved_stream_replays_beside_a_busy_thread() -> None:
    state = torch.get_rng_state()
    expected = torch.rand(4)
    torch.set_rng_state(state)
    with beside(lambda pause: pause()) as finish:
        activities.compile_backend(lambda: (torch.rand(3), finish()))
    expect_close(torch.rand(4), expected)


@scenario()
def hot_code_reads_the_state_of_its_trace() -> None:
    def read_often(x: Any) -> Any:
        # Python speeds up an instruction after its first few runs.
        found.extend(fx.CURRENT_PATCHER for _ in range(100))
        return x

    found = list[object]()
    torch.fx.symbolic_trace(read_often)
    expect(None not in found, f"{found.count(None)} of 100 reads missed the trace")


@scenario()
def failed_backward_trace_names_its_forward_call() -> None:
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: 1 / 0)

    def step(x: Any) -> Any:
        before = x.sin()
        culprit = broken(before)
        return culprit.cos()

    broken, call = torch.compiler.allow_in_graph(lambda x: Broken.apply(x)), warm_call()
    Task(call).result()
    with warnings.catch_warnings(record=True) as caught, expect_error(RuntimeError, "ZeroDivisionError"):
        torch.compile(step, backend="aot_eager")(X.clone().requires_grad_())
    told = [str(each.message) for each in caught]
    expect(any("BrokenBackward" in each and "culprit = " in each for each in told), f"it warned of {told}")


def _expect_no_rewind(call: Callable[[], object]) -> None:
    """From torch 2.12, C++ saves Python's random stream before it calls Dynamo, and restores it afterwards."""
    drawn, stock_getstate = list[float](), random.getstate

    def draw_as_another_thread_could() -> object:
        state = stock_getstate()
        drawn.append(random.random())
        return state

    Task(warm_call).result()
    with mock.patch("random.getstate", draw_as_another_thread_could):
        call()
    expect(random.random() not in drawn, "Python's random stream was rewound")


@scenario()
def eager_call_under_a_stance_rewinds_no_stream() -> None:
    needs(hasattr(torch.compiler, "set_stance"), "stances")
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    compiled(X)

    def call_with_a_new_shape() -> None:
        with torch.compiler.set_stance("eager_on_recompile"):
            expect_close(compiled(X[:1]), X[:1] + 1)

    _expect_no_rewind(call_with_a_new_shape)
    with mock.patch("random.setstate"):
        call_with_a_new_shape()
    state, drawn = random.getstate(), random.random()
    random.setstate(state)
    expect(random.random() == drawn, "the program's own rewind was skipped")


@scenario()
def warm_fullgraph_call_that_logs_neither_rewinds_nor_waits() -> None:
    def log(x: Any) -> None:
        logged.append(x)

    def double(x: Any) -> Any:
        log(x + 1)
        return x * 2

    needs("2.11" <= torch.__version__ < "2.15", "a release whose C++ skips such a function")
    logged = list[Any]()
    torch._dynamo.config.reorderable_logging_functions.add(log)
    compiled = torch.compile(double, backend="eager", fullgraph=True)
    compiled(X)
    _expect_no_rewind(lambda: expect_close(compiled(X), X * 2))
    with beside(_hold_the_compile_lock):
        expect_close(Task(compiled, X).result(), X * 2)
    expect(len(logged) == 3, f"{len(logged)} of 3 calls logged")


def _hold_the_compile_lock(pause: Pause) -> None:
    with torch._dynamo.convert_frame.compile_lock:
        pause()


@scenario()
def triton_reads_a_kernel_that_names_math_during_a_trace() -> None:
    def key_of_a_new_kernel() -> str:
        def kernel(angle):  # type: ignore[no-untyped-def]  # Triton would look up an annotation.
            return angle * math.pi

        return triton.jit(kernel).cache_key

    triton = library("triton")
    alone = key_of_a_new_kernel()
    with beside(activities.symbolic_trace):
        expect(key_of_a_new_kernel() == alone, "the kernel got another cache key")
