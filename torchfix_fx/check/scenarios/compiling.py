"""Compiles and compiled calls on several threads."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import random
import signal
import sys
import threading
from importlib import import_module
from typing import Any

import torch

from torchfix_fx.check.harness import (
    Backend,
    Pause,
    Task,
    allow_several_shapes_at_once,
    beside,
    checked_call,
    expect,
    expect_close,
    in_parallel,
    needs,
    scenario,
    wait,
    warm_call,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import X
from torchfix_fx.check.symptoms import COMPILE_METRICS, COUNTS, CRASH, FX_STATE, SPOILT_COMPILE, WRONG_VALUES
from torchfix_fx.isolation import gil

GROUP = "compiling"


def first_calls_together(function: Any, x: Any, count: int, inner: str = "eager", **options: Any) -> Any:
    """Make one call from `count` threads, all of which miss the cache before the first compile ends."""
    compiling, all_waiting = threading.Event(), threading.Event()
    backend = Backend(inner, on_compile=lambda: (compiling.set(), wait(all_waiting)))
    compiled, tasks = torch.compile(function, backend=backend, **options), list[Task]()
    for _ in range(count):
        tasks.append(Task(compiled, x))
        tasks[-1].wait_until_inside("__call__")
        wait(compiling)
    all_waiting.set()
    for task in tasks:
        expect_close(task.result(300), function(x))
    backend.expect(compiles=1, runs=count)
    return compiled, backend


@scenario("compile-once", symptom=COUNTS)
def first_calls_share_one_compile() -> None:
    compiled, backend = first_calls_together(lambda x: x.sin(), X, 10, dynamic=False)
    for size in range(5, 12):  # The rest of the recompile limit.
        compiled(torch.ones(size))
    backend.expect(compiles=8, runs=17)


@scenario("compile-once", symptom=f"{COUNTS}|LimitHit")
def first_fullgraph_calls_share_one_compile() -> None:
    first_calls_together(lambda x: x.sin(), X, 10, fullgraph=True)


@scenario("compile-once", symptom=COUNTS)
def shared_compile_dies_with_what_it_guards() -> None:
    def apply_kind(x: Any) -> Any:
        return x * kinds[0].factor

    kinds: list[Any] = [type("Kind", (), {"factor": 2})]
    compiled, backend = first_calls_together(apply_kind, X, 12)
    kinds.clear()
    gc.collect()
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(apply_kind.__code__)
    alive = [entry for entry in entries if entry.code is not None]
    expect(not alive, f"{len(alive)} entries outlived the class whose address they test")
    kinds.append(type("Kind", (), {"factor": 3}))
    expect_close(compiled(X), X * 3)
    backend.expect(compiles=2, runs=13)  # The dead entries have not used up the recompile limit.


@scenario("compile-once", symptom=f"{COUNTS}|{SPOILT_COMPILE}|{CRASH}")
def server_meets_new_shapes() -> None:
    model, backend = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), Backend("aot_eager")
    served, inputs = (
        torch.compile(model, backend=backend, dynamic=False),
        [X.repeat(n, 1) for n in range(2, 8)],
    )
    expected = [model(x) for x in inputs]

    def serve(worker: int) -> None:
        for request in range(300):
            index = (request * (worker + 1)) % len(inputs) if request > 6 else request % len(inputs)
            expect_close(served(inputs[index]), expected[index])

    allow_several_shapes_at_once()
    sys.setswitchinterval(1e-5)
    in_parallel(serve, 4)
    backend.expect(compiles=6, runs=1200)


@scenario("backward-once", symptom=f"the backward was compiled|{COMPILE_METRICS}|{FX_STATE}")
def first_backwards_share_one_compile() -> None:
    compiles, pauses = list[None](), list[Pause]()

    def compiler(graph: Any, inputs: Any) -> Any:
        compiles.append(None)
        pauses.pop()() if pauses else None
        return graph.forward

    model = torch.compile(lambda x: x.sin().sum(), backend=activities.aot_backend(compiler))
    leaves = [X.clone().requires_grad_() for _ in range(2)]
    losses = [model(leaf) for leaf in leaves]
    with beside(lambda pause: (pauses.append(pause), losses[0].backward())):
        second = Task(losses[1].backward)
        second.wait_until_inside("wait")
    second.result()
    for leaf in leaves:
        expect_close(leaf.grad, X.cos())
    expect(len(compiles) == 1, f"the backward was compiled {len(compiles)} times")


@scenario("compile-metrics", symptom=COMPILE_METRICS)
def compile_during_backward_compile() -> None:
    def first_backward(pause: Pause) -> None:
        backend = activities.aot_backend(lambda graph, inputs: (pause(), graph.forward)[1])
        x = X.clone().requires_grad_()
        torch.compile(lambda x: x.sin().sum(), backend=backend)(x).backward()
        expect_close(x.grad, X.cos())

    records = torch._dynamo.utils.get_compilation_metrics
    before = len(records())
    first_backward(bool)
    alone = len(records()) - before
    with beside(first_backward):
        first_backward(bool)
    expect(len(records()) == before + 3 * alone, "overlapping compiles shared one record of metrics")


@scenario("compile-once", fresh=True, symptom=f"backward compiles|{COMPILE_METRICS}|{SPOILT_COMPILE}")
def replicas_train_with_inductor() -> None:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    graphs, ready = list[bool](), threading.Barrier(4, timeout=300)

    def counting(*args: Any, **kwargs: Any) -> Any:
        graphs.append(bool(kwargs.get("is_backward")))
        return compile_fx_inner(*args, **kwargs)

    def train(_: int) -> None:
        x = X.clone().requires_grad_()
        loss, compiled = step(x)
        ready.wait()
        loss.backward()
        expect(compiled, "ran uncompiled")
        expect_close(x.grad, X.cos())

    torch._functorch.config.enable_autograd_cache = False
    backend = lambda graph, inputs: compile_fx(graph, inputs, counting)  # noqa: E731
    step = torch.compile(lambda x: (x.sin().sum(), torch.compiler.is_dynamo_compiling()), backend=backend)
    in_parallel(train, 4, 300)
    expect(
        graphs == [False, True], f"{graphs.count(False)} forward and {graphs.count(True)} backward compiles"
    )


@scenario("external-objects", symptom=WRONG_VALUES)
def compiled_call_keeps_its_module() -> None:
    leaf_function = getattr(torch._dynamo.decorators, "leaf_function", None)
    needs(leaf_function, "leaf_function")
    call_module = torch._dynamo.decorators.leaf_function(lambda module, x: (module(x),))
    call_module.register_fake(lambda module, x: (torch.empty_like(x),))
    tanh, sigmoid = torch.nn.Tanh(), torch.nn.Sigmoid()

    def call_tanh(pause: Pause) -> None:
        backend = Backend(on_run=pause)
        expect_close(torch.compile(lambda x: call_module(tanh, x)[0], backend=backend)(X), X.tanh())

    call = warm_call(lambda x: call_module(sigmoid, x)[0])
    with beside(call_tanh):
        call()


def _with_break(x: Any) -> Any:
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


@scenario("call-flags", symptom="graph_break")
def error_on_graph_break_stays_on_its_thread() -> None:
    needs(hasattr(torch._dynamo, "error_on_graph_break"), "error_on_graph_break")

    def forbid_breaks(pause: Pause) -> None:
        with torch._dynamo.error_on_graph_break(True):
            pause()

    backend = Backend()
    with beside(forbid_breaks):
        expect_close(torch.compile(_with_break, backend=backend)(X), X.sin().cos())
    backend.expect(compiles=2, runs=2)


@scenario("fullgraph-count", symptom="found no compiled frames")
def overlapping_fullgraph_calls() -> None:
    def end_slowly(pause: Pause) -> None:
        @contextlib.contextmanager
        def around_each_call() -> Any:
            yield
            pause()

        backend: Any = Backend()
        backend.backend_ctx_ctor = around_each_call
        expect_close(torch._dynamo.optimize(backend, nopython=True)(lambda x: x.cos())(X), X.cos())

    def begin_slowly(pause: Pause) -> None:
        expect_close(
            torch.compile(lambda x: x.tan(), backend=Backend(on_compile=pause), fullgraph=True)(X), X.tan()
        )

    # While this call runs, one ends, which stops the counter, and one begins, which sets it to zero.
    with beside(end_slowly) as finish, contextlib.ExitStack() as later:
        backend = Backend(on_run=lambda: (finish(), later.enter_context(beside(begin_slowly))))
        expect_close(torch.compile(lambda x: x.sin(), backend=backend, fullgraph=True)(X), X.sin())


@scenario("fullgraph-count", symptom=COUNTS)
def graph_breaks_during_fullgraph_call() -> None:
    backend = Backend()
    with beside(lambda pause: activities.compiled_call(pause, fullgraph=True)):
        expect_close(torch.compile(_with_break, backend=backend)(X), X.sin().cos())
    backend.expect(compiles=2, runs=2)


@scenario("global-settings", symptom="default dtype went back|default_dtype state changed")
def settings_survive_a_compile() -> None:
    with beside(activities.compile_backend):
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        torch.backends.cuda.matmul.allow_tf32 = True
    expect(torch.get_default_dtype() == torch.float64, "the default dtype went back")
    expect(torch.are_deterministic_algorithms_enabled(), "determinism went back")
    expect(torch.backends.cuda.matmul.allow_tf32, "allow_tf32 went back")


@scenario("unseeded-streams", symptom="repeated itself")
def unseeded_draws_survive_a_compile() -> None:
    with beside(activities.compile_aot):
        drawn = torch.rand(8)
    expect(not torch.equal(torch.rand(8), drawn), "torch.rand repeated itself")


@scenario("seed-watch", symptom="repeated itself")
def seeding_brings_the_rewind_back() -> None:
    def repeats() -> bool:
        with beside(activities.compile_backend):
            drawn = torch.rand(8)
        return bool(torch.equal(torch.rand(8), drawn))

    expect(not repeats(), "an unseeded torch.rand repeated itself")
    torch.default_generator.manual_seed(5)
    expect(repeats(), "a seeded stream is not treated as on stock torch")


@scenario("random-streams", symptom="repeated itself")
def torch_draws_survive_a_compile() -> None:
    torch.manual_seed(0)
    with beside(activities.compile_aot):
        drawn = torch.rand(8)
    expect(not torch.equal(torch.rand(8), drawn), "torch.rand repeated itself")


@scenario("random-streams", symptom="repeated itself")
def python_draws_survive_a_compile() -> None:
    with beside(activities.compile_aot):
        drawn = random.random()
    expect(drawn not in [random.random() for _ in range(100)], "random.random repeated itself")


def _expect_child_to_run(work: Pause) -> None:
    needs(hasattr(os, "fork"), "os.fork")
    if (child := os.fork()) == 0:
        try:
            signal.alarm(10)
            work()
            os._exit(0)
        finally:
            os._exit(2)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    expect(code == 0, "the child hung" if code == -signal.SIGALRM else f"the child failed with status {code}")


@scenario("fork-child", symptom="the child (hung|failed)")
def child_forked_during_compile() -> None:
    def work() -> None:
        checked_call()()
        activities.symbolic_trace(bool)
        expect(not torch.is_anomaly_enabled(), "anomaly detection stays on")

    with beside(activities.compile_aot):
        _expect_child_to_run(work)


@scenario("fake-device-guard", fresh=True, symptom=CRASH)
def compile_after_the_first_compiler_ends() -> None:
    Task(warm_call).result()
    for function in (lambda x: x.cos(), lambda x: x.tan(), lambda x: x.exp()):
        warm_call(function)


@scenario("switch-interval", symptom="for the GIL after each torch call")
def gil_is_shared_during_compile() -> None:
    needs(gil.is_on(), "GIL")
    before, seen = sys.getswitchinterval(), list[float]()
    activities.compile_backend(lambda: seen.append(sys.getswitchinterval()))
    expect(seen == [before], "the switch interval changed with one thread at work")
    with beside(activities.compile_backend):
        during = sys.getswitchinterval()
    expect(during < 0.001, f"other threads wait {during} s for the GIL after each torch call")
    expect(sys.getswitchinterval() == before, "the switch interval was not restored")
    with beside(activities.compile_backend):
        sys.setswitchinterval(0.02)
    expect(sys.getswitchinterval() > 0.019, "the program's own switch interval was undone")


@scenario("second-thread", symptom=COUNTS)
def second_thread_arrives_during_the_first_compile() -> None:
    compiled, backend = first_calls_together(lambda x: x.cos(), X, 2, fullgraph=True)
    expect_close(compiled(X), X.cos())
    backend.expect(compiles=1, runs=3)


@scenario("unseen-by-dynamo", symptom="default dtype went back|default_dtype state changed")
def compiled_code_assigns_tf32_during_a_compile() -> None:
    def assign(x: Any) -> Any:
        torch.backends.cuda.matmul.allow_tf32 = False
        return x * 2

    call = warm_call(assign, fullgraph=True)
    with beside(activities.compile_backend):
        torch.set_default_dtype(torch.float64)
    expect(torch.get_default_dtype() == torch.float64, "the default dtype went back")
    torch.set_default_dtype(torch.float32)
    call()


@scenario("fork-child", symptom="the child hung")
def child_forked_inside_a_cached_property() -> None:
    class Slow:
        def __init__(self, pause: Pause) -> None:
            self.pause = pause

        @functools.cached_property
        def value(self) -> object:
            return self.pause()

    with beside(lambda pause: activities.compile_backend(lambda: Slow(pause).value)):
        _expect_child_to_run(lambda: (Slow(bool).value, checked_call()()))


@scenario("fork-child", symptom="the child hung")
def child_forked_during_an_import_of_a_strict_export() -> None:
    class Importing(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            return x * load_factor()

    def export(pause: Pause) -> None:
        def hold(event: str, args: Any) -> None:
            if event == "exec" and args[0].co_filename.endswith("colorsys.py") and os.getpid() == parent:
                pause()

        sys.addaudithook(hold)
        torch.export.export(Importing(), (X,), strict=True)

    load_factor = torch.compiler.assume_constant_result(lambda: import_module("colorsys").ONE_THIRD)
    parent = os.getpid()
    sys.modules.pop("colorsys", None)
    with beside(export):
        _expect_child_to_run(lambda: import_module("colorsys").ONE_THIRD)
