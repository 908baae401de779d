"""A trace on one thread, and compiled or eager code on another."""

from __future__ import annotations

import math
import pickle
import sys
import threading
from functools import partial
from math import sqrt
from typing import Any

import torch
from torch.fx import _symbolic_trace as fx
from torch.fx.experimental.proxy_tensor import make_fx

from torchfix_fx.check.harness import (
    Backend,
    Pause,
    Task,
    beside,
    checked_call,
    expect,
    expect_close,
    expect_error,
    in_parallel,
    library,
    scenario,
    wait,
    warm_call,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import X, node_kinds
from torchfix_fx.check.symptoms import COUNTS, FX_FLAG, FX_HOOKS, FX_STATE, SPOILT_COMPILE, WRONG_VALUES

GROUP = "tracing"


@torch.fx.wrap
def wrapped_scale(x: Any, factor: float = 2.0) -> Any:
    return x * factor


class CallsSuper(torch.nn.Linear):
    """As transformers' layers do."""

    def __call__(self, *args: Any) -> Any:
        return super().__call__(*args)


def _warm_call_beside(work: Any) -> None:
    call = warm_call()
    with beside(work):
        call()


@scenario("fx-tracing-flag", "fx-hooks", symptom=FX_STATE)
def compiled_call_during_trace() -> None:
    _warm_call_beside(activities.symbolic_trace)


@scenario("fx-tracing-flag", symptom=FX_FLAG)
def compiled_call_during_compile() -> None:
    _warm_call_beside(activities.compile_aot)


@scenario("fx-tracing-flag", symptom=FX_FLAG)
def compiled_call_during_eager_flex_attention() -> None:
    activities.needs_learned_flex_bias()
    _warm_call_beside(activities.eager_flex_attention)


@scenario("fx-tracing-flag", symptom=FX_FLAG)
def compiled_call_during_backward_compile() -> None:
    def first_backward(pause: Pause) -> None:
        def compiler(graph: Any, inputs: Any) -> Any:
            make_fx(activities.pausing_identity(pause))(X)
            return graph.forward

        x = X.clone().requires_grad_()
        torch.compile(lambda x: x.sin().sum(), backend=activities.aot_backend(compiler))(x).backward()
        expect_close(x.grad, X.cos())

    _warm_call_beside(first_backward)


@scenario("fx-tracing-flag", "fx-hooks", symptom=f"{COUNTS}|{FX_HOOKS}")
def compiled_call_with_nested_trace_check_off() -> None:
    torch._dynamo.config.error_on_nested_fx_trace = False
    _warm_call_beside(activities.symbolic_trace)


@scenario("fx-hooks", symptom=FX_HOOKS)
def crossed_traces_leave_nothing_behind() -> None:
    call, before = warm_call(), (dict(vars(torch.nn.Module)), dict(vars(math)))
    with beside(activities.symbolic_trace) as finish:
        activities.symbolic_trace(finish)
    expect((dict(vars(torch.nn.Module)), dict(vars(math))) == before, "nn.Module or math stays patched")
    call()


@scenario("fx-hooks", symptom=FX_STATE)
def crossed_eager_flex_attention() -> None:
    activities.needs_learned_flex_bias()
    before = vars(torch.nn.Module)["__call__"]
    with beside(activities.eager_flex_attention) as finish:
        activities.eager_flex_attention(finish)
    expect(vars(torch.nn.Module)["__call__"] is before and not fx.is_fx_tracing(), "the trace never ended")


@scenario("fx-hooks", symptom=FX_HOOKS)
def eager_module_during_trace() -> None:
    layer = torch.nn.Linear(4, 4)
    expected = layer(X)
    with beside(activities.symbolic_trace):
        expect_close(layer(X), expected)


@scenario("fx-hooks", symptom=FX_HOOKS)
def shared_module_during_its_trace() -> None:
    layer = torch.nn.Linear(4, 4)
    expected = layer(X)
    with beside(partial(activities.symbolic_trace, layer=layer)):
        expect_close(layer(X), expected)


@scenario("fx-hooks", symptom=SPOILT_COMPILE)
def trace_keeps_its_hooks_during_compile() -> None:
    with beside(activities.symbolic_trace) as finish:
        activities.compile_backend(finish)


@scenario("fx-hooks", symptom=FX_HOOKS)
def trace_keeps_wrapped_functions_when_another_ends() -> None:
    with beside(activities.symbolic_trace) as finish:
        traced = torch.fx.symbolic_trace(
            lambda x: (finish(), wrapped_scale(x) / math.sqrt(sqrt(x.shape[0])))[1]
        )
    targets = [node.target for node in traced.graph.nodes]
    expect(targets.count(math.sqrt) == 2 and wrapped_scale in targets, f"traced {targets}")


@scenario("fx-hooks", symptom="got a str")
def bare_patcher_is_private() -> None:
    """torch_geometric uses FX's patcher without Tracer.trace."""

    def patch_modules(pause: Pause) -> None:
        with fx._Patcher() as patcher:
            patcher.patch_method(torch.nn.Module, "__call__", lambda module, x: "hooked", deduplicate=False)
            pause()
            expect(torch.nn.Tanh()(X) == "hooked", "the hook was lost")

    with beside(patch_modules):
        expect_close(torch.nn.Tanh()(X), X.tanh())


def _uses_all_that_fx_hooks() -> Any:
    first, second = CallsSuper(4, 4), torch.nn.Sequential(torch.nn.Linear(4, 4))
    return lambda x: wrapped_scale(second.__call__(first(x))) * math.sqrt(x.ndim + 3) / sqrt(9) + second(x)


@scenario("dynamo-sees-originals", symptom=f"{COUNTS}|{SPOILT_COMPILE}")
def no_recompile_during_trace() -> None:
    call = warm_call(_uses_all_that_fx_hooks(), fullgraph=True)
    with beside(activities.symbolic_trace):
        call()


@scenario("dynamo-sees-originals", symptom=SPOILT_COMPILE)
def first_compile_during_trace() -> None:
    call = checked_call(_uses_all_that_fx_hooks(), fullgraph=True)
    with beside(activities.symbolic_trace):
        call()
    call()


@scenario("dynamo-sees-originals", symptom=SPOILT_COMPILE)
def trace_starts_in_the_middle_of_a_compile() -> None:
    function = _uses_all_that_fx_hooks()
    expected = function(X)

    def compile_it(pause: Pause) -> None:
        backend = Backend(on_compile=pause)
        compiled = torch.compile(function, backend=backend, fullgraph=True)
        for _ in range(2):
            expect_close(compiled(X), expected)
        backend.expect(compiles=1, runs=2)

    with beside(compile_it) as finish:
        activities.symbolic_trace(finish)


@scenario("compiling-flags", symptom="true in eager code")
def is_compiling_during_compile() -> None:
    with beside(activities.compile_backend):
        expect(not torch.compiler.is_compiling(), "is_compiling() is true in eager code")


@scenario("compiling-flags", symptom="true in eager code")
def is_compiling_during_export() -> None:
    readers = [torch.compiler.is_compiling, getattr(torch.compiler, "is_exporting", bool)]
    with beside(activities.export):
        expect(not any(read() for read in readers), "is_compiling() or is_exporting() is true in eager code")


@scenario("compiling-flags", "node-metadata", symptom=f"stays true|{SPOILT_COMPILE}")
def compile_crosses_export() -> None:
    with beside(activities.compile_backend) as finish:
        activities.export(finish)
    expect(not torch.compiler.is_compiling(), "is_compiling() stays true")


@scenario("compiling-flags", symptom=COUNTS)
def decorating_during_export() -> None:
    with beside(activities.export):
        call = checked_call()
    call()


@scenario(
    "fx-hooks",
    symptom=rf"{SPOILT_COMPILE}|{COUNTS}|{WRONG_VALUES}|BrokenBarrier|tuple index out of range|traced \[",
)
def workers_trace_and_run() -> None:
    def work(_: int) -> None:
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(6)))
        for _ in range(10):
            traced = torch.fx.symbolic_trace(activities.Pausing(meet, model))
            expect(node_kinds(traced).count("call_module") == 6, f"traced {node_kinds(traced)}")
            expect_close(traced(X), model(X))

    barrier = threading.Barrier(3, timeout=10)

    def meet() -> None:
        barrier.wait()

    in_parallel(work, 3)


@scenario("transformers-flex-cache", fresh=True, symptom="built [2-9] times")
def transformers_builds_flex_attention_once() -> None:
    wrapper = library("transformers.integrations.flex_attention").WrappedFlexAttention
    stock_compile, entered, builds = torch.compile, threading.Semaphore(0), list[None]()

    def slow_compile(*args: Any, **kwargs: Any) -> Any:
        builds.append(None)
        entered.release() if len(builds) > 1 else entered.acquire(timeout=1)  # Wait for a second builder.
        return stock_compile(*args, **kwargs)

    torch.compile = slow_compile
    functions = in_parallel(lambda _: wrapper(False)(), 4)
    expect(len(builds) == 1 and len(set(functions)) == 1, f"built {len(builds)} times")


@scenario("graph-unpickling", symptom=WRONG_VALUES)
def unpickling_during_unpickling() -> None:
    def load(saved: bytes, pause: Pause) -> Any:
        with activities.pausing_at(pause, lambda frame: frame.f_code.co_name == "trace"):
            return pickle.loads(saved)

    add, multiply = (
        pickle.dumps(torch.fx.symbolic_trace(each)) for each in (lambda x: x + 1, lambda x: x * 9)
    )
    with beside(partial(load, add)) as finish:
        expect_close(load(multiply, bool)(X), X * 9)
        expect_close(finish()(X), X + 1)


@scenario("graph-code", symptom="outside its own namespace")
def code_generated_twice_at_once() -> None:
    def generate(pause: Pause) -> str:
        with activities.pausing_at(pause, lambda frame: frame.f_code.co_name == "_python_code"):
            return str(graph.python_code("self").src)

    graph = torch.fx.symbolic_trace(lambda x: torch.where(x > 0, x, -1.0).sin()).graph
    list(graph.nodes)[1].name = "not a name"  # Only generated code has a valid one for it.
    alone, first_has_ended = generate(bool), threading.Event()
    with beside(generate):
        second = Task(generate, partial(wait, first_has_ended))
        second.wait_until_inside("wait")
    first_has_ended.set()
    expect(second.result() == alone, "the code has names from outside its own namespace")


@scenario("fx-hooks", symptom="the trace's hooks stay")
def interrupt_in_a_traces_cleanup() -> None:
    def interrupt(frame: Any, event: str, _: object) -> None:
        if vars(torch.nn.Module)["__getattr__"] is not before["__getattr__"]:
            hooked.set()
        elif hooked.is_set():
            sys.setprofile(None)
            raise KeyboardInterrupt

    model, before, hooked = (
        torch.nn.Sequential(torch.nn.Linear(4, 4)),
        dict(vars(torch.nn.Module)),
        threading.Event(),
    )
    expected = model(X)
    with expect_error(KeyboardInterrupt):
        sys.setprofile(interrupt)
        torch.fx.symbolic_trace(model)
    expect(dict(vars(torch.nn.Module)) == before and fx.CURRENT_PATCHER is None, "the trace's hooks stay")
    expect_close(model(X), expected)
