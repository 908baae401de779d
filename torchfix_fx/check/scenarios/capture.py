"""make_fx, export and higher-order operators on several threads."""

from __future__ import annotations

import copy
import io
import math
import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _python_dispatch

from torchfix_fx.check.harness import (
    Backend,
    Pause,
    Task,
    beside,
    checked_call,
    expect,
    expect_close,
    expect_error,
    needs,
    scenario,
    wait,
    warm_call,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import Pausing, X
from torchfix_fx.check.symptoms import (
    COUNTS,
    EXPORT_STATE,
    FX_FLAG,
    FX_HOOKS,
    FX_STATE,
    SPOILT_COMPILE,
    WRONG_VALUES,
)

GROUP = "capture"


def _beside_other_decompositions(body: Any) -> None:
    """Trace `body` while a make_fx that began later, and turns sin into zero, is under way."""
    begun, other_begun, recorded = threading.Event(), threading.Event(), threading.Event()

    def other(x: Any) -> Any:
        other_begun.set()
        wait(recorded)
        return x.sin()

    def trace_other() -> Any:
        wait(begun)
        return make_fx(other, decomposition_table={torch.ops.aten.sin.default: lambda x: x * 0})(X)

    def mine(x: Any) -> Any:
        begun.set()
        wait(other_begun)
        result = body(x)
        recorded.set()
        others.append(task.result())
        return result

    task, others = Task(trace_other), list[Any]()
    expect_close(make_fx(mine)(X)(X), X.sin())
    expect_close(others[0](X), X * 0)


@scenario("make-fx-state", symptom=WRONG_VALUES)
def make_fx_keeps_its_decompositions() -> None:
    _beside_other_decompositions(torch.sin)


@scenario("make-fx-state", symptom=WRONG_VALUES)
def cond_keeps_its_tracer() -> None:
    branches = (lambda x: (x.sin(),), lambda x: (x.cos(),))
    _beside_other_decompositions(lambda x: torch.ops.higher_order.cond(x.sum() > 0, *branches, (x,))[0])


@scenario("fx-constant-names", symptom="the constants have other names")
def constants_are_numbered_per_trace() -> None:
    def trace(pause: Pause) -> list[str]:
        traced = make_fx(lambda x: (x + first, pause(), x * second)[::2])(X)
        return [node.name for node in traced.graph.nodes]

    first, second = X.sin(), X.cos()
    alone = trace(bool)
    with beside(trace) as finish:
        make_fx(lambda x: x + first + second + X.tan() + x.new_tensor([1.0]))(X.clone())
        expect(finish() == alone, "the constants have other names")


@scenario("node-metadata", symptom="the other thread's stack trace")
def node_metadata_stays_with_its_trace() -> None:
    with beside(activities.compile_aot):
        traced = torch.fx.symbolic_trace(lambda x: x.sin())
    traces = "".join(node.stack_trace or "" for node in traced.graph.nodes)
    expect("function_of_the_other_thread" not in traces, "nodes carry the other thread's stack trace")


@scenario("node-metadata", symptom=COUNTS)
def no_recompile_during_annotation() -> None:
    needs(hasattr(torch.fx.traceback, "annotate"), "fx.traceback.annotate")

    def annotate(pause: Pause) -> None:
        with torch.fx.traceback.annotate({"stage": 1}):
            pause()

    call = warm_call()
    with beside(annotate):
        call()


@scenario("dispatch-state", symptom=COUNTS)
def compile_during_dispatch_mode() -> None:
    call = checked_call()
    with beside(activities.dispatch_mode):
        call()
    call()


@scenario("dispatch-state", symptom="a mode is still reported active")
def crossed_dispatch_modes() -> None:
    with beside(activities.dispatch_mode) as finish:
        activities.dispatch_mode(finish)
    expect(not _python_dispatch.is_in_torch_dispatch_mode(), "a mode is still reported active")
    warm_call()


@scenario("dispatch-state")
def threads_share_a_dispatch_mode() -> None:
    class Passive(_python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **kwargs or {})

    def enter(pause: Pause) -> None:
        with mode:
            pause()

    mode = copy.deepcopy(Passive())
    # A mode enters itself again to see the operators of a decomposition.
    with ExitStack() as other_thread, mode, mode:
        other_thread.enter_context(beside(enter))
    expect(not _python_dispatch.is_in_torch_dispatch_mode(), "a mode is still reported active")
    warm_call()


@scenario("dispatch-state", symptom=f"ran uncompiled|{SPOILT_COMPILE}")
def export_finishes_during_compile() -> None:
    with beside(activities.export) as finish:
        activities.compile_backend(finish)


@scenario("dispatch-cache", symptom="aten.erfc.default DispatchKey")
def operator_met_by_two_traces_at_once() -> None:
    def trace(pause: Pause) -> None:
        def is_cache_miss(frame: Any) -> bool:
            return frame.f_locals.get("self") is torch.ops.aten.erfc.default and "key" in frame.f_locals

        with activities.pausing_at(pause, is_cache_miss):
            traced = make_fx(lambda x: x.erfc(), tracing_mode="symbolic")(X)
        expect_close(traced(X), X.erfc())

    with beside(trace):
        trace(bool)


@scenario("graph-module-state", symptom=COUNTS)
def graph_module_built_during_compile() -> None:
    graph = torch.fx.symbolic_trace(lambda x: x.sin()).graph
    with beside(activities.compile_backend):
        built = torch.fx.GraphModule(torch.nn.Module(), graph)
    warm_call(built)


@scenario("export-state", symptom=EXPORT_STATE)
def export_during_export() -> None:
    with beside(activities.export):
        activities.export(bool)


@scenario("export-state", symptom=EXPORT_STATE)
def crossed_exports_restore_backends() -> None:
    before = (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled)
    with beside(activities.export) as finish:
        activities.export(finish)
    expect((torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled) == before, "backends stay off")


@scenario("export-builtins", symptom="math.pow changed")
def builtins_during_export() -> None:
    small, large = torch.tensor(1.0), torch.tensor(2.0)
    with beside(activities.export):
        expect(repr(math.pow(2, 3)) == "8.0", "math.pow changed")
        expect(max(small, large) is large and min(small, large) is small, "max or min changed")


@scenario("dynamo-sees-originals", symptom=f"{COUNTS}|{SPOILT_COMPILE}")
def no_recompile_during_export() -> None:
    call = warm_call(lambda x: x * max(x.ndim, 2) + math.pow(min(x.ndim, 3), 2))
    with beside(activities.export):
        call()


@scenario("dynamo-sees-originals", symptom=f"{COUNTS}|{SPOILT_COMPILE}")
def first_compile_during_export() -> None:
    call = checked_call(lambda x: x * max(x.sum(), x.prod()) + min(x.sum(), 3), fullgraph=True)
    with beside(activities.export):
        call()
    call()


@scenario("fx-hooks", symptom=f"allowed_builtin_ops|{FX_HOOKS}")
def export_during_trace() -> None:
    class Rounding(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            return x * math.ceil(x.shape[0] / 3)

    sizes = {"x": {0: torch.export.Dim("size", max=64)}}
    with beside(activities.symbolic_trace):
        program = torch.export.export(Rounding(), (X,), dynamic_shapes=sizes, strict=False)
    expect_close(program.module()(torch.ones(7)), torch.full((7,), 3.0))


@scenario("export-save", symptom="existing FakeTensor reducer")
def save_during_save() -> None:
    model, stock_save, here = torch.nn.Linear(4, 4), torch.save, threading.local()
    program = torch.export.export(model, (X,))

    def slow_save(*args: Any, **kwargs: Any) -> None:
        here.pause()
        stock_save(*args, **kwargs)

    def save(pause: Pause) -> None:
        here.pause, archive = pause, io.BytesIO()
        torch.export.save(program, archive)
        expect_close(torch.export.load(io.BytesIO(archive.getvalue())).module()(X), model(X))

    torch.save = slow_save
    with beside(save) as finish:
        save(finish)


@scenario("export-load", symptom="_CURRENT_DESERIALIZER|in deserialize")
def load_during_load() -> None:
    from torch._export.serde.serialize import GraphModuleDeserializer

    model, archive = torch.nn.Linear(4, 4), io.BytesIO()
    torch.export.save(torch.export.export(model, (X,)), archive)
    stock_step, here = GraphModuleDeserializer.deserialize_graph, threading.local()

    def step(*args: Any) -> Any:
        here.pause()
        return stock_step(*args)

    def load(pause: Pause) -> None:
        here.pause = pause
        expect_close(torch.export.load(io.BytesIO(archive.getvalue())).module()(X), model(X))

    GraphModuleDeserializer.deserialize_graph = step
    with beside(load):
        load(bool)


@scenario("export-keeps-caches", symptom=COUNTS)
def no_recompile_after_strict_export() -> None:
    call = warm_call()
    Task(lambda: torch.export.export(Pausing(bool), (X,), strict=True)).result()
    call()


@scenario("export-own-code", "export-keeps-caches", symptom=COUNTS)
def strict_export_of_a_compiled_class() -> None:
    def export() -> Any:
        return torch.export.export(model, (X,), strict=True).graph_module.code

    model = Pausing(bool)
    alone, call = export(), warm_call(Pausing(bool))
    for _ in range(10):  # More than the recompile limit.
        expect(Task(export).result() == alone, "the graph differs beside other threads")
    call()


@scenario(
    "export-compile-lock", "dispatch-state", symptom=f"Dynamo ran on two threads at once|{EXPORT_STATE}"
)
def compile_waits_for_strict_export() -> None:
    def export(pause: Pause) -> None:
        factor = torch.compiler.assume_constant_result(lambda: (pause(), 2)[1])
        model = Pausing(bool, lambda x: x * factor())
        expect_close(torch.export.export(model, (X,), strict=True).module()(X), X * 2)

    with beside(export):
        task = Task(warm_call)
        task.wait_until_inside("__call__")
        expect(task.thread.is_alive(), "Dynamo ran on two threads at once")
    task.result()


def _decompose(pause: Pause) -> None:
    """Stand in the middle of a run_decompositions that keeps linear whole."""
    program = torch.export.export(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), (X,))
    table = {torch.ops.aten.tanh.default: lambda x: (pause(), x.sigmoid())[1]}
    code = program.run_decompositions(table).graph_module.code
    expect("aten.linear" in code and "aten.sigmoid" in code, "run_decompositions ignored its table")


@scenario("operator-kernels", symptom=f"thread's decompositions|in _maybe_fixup_gm|{FX_FLAG}")
def captures_during_run_decompositions() -> None:
    needs(torch.__version__ >= "2.6", "decomposition table that keeps composite operators")
    layer, x = torch.nn.Linear(4, 4), X.view(1, 4)

    def capture() -> list[str]:
        graphs = [make_fx(layer, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x).code]
        graphs.append(torch.export.export(layer, (x,)).run_decompositions().graph_module.code)
        backend = activities.aot_backend(lambda graph, inputs: (graphs.append(graph.code), graph.forward)[1])
        torch.compile(lambda x: layer(x).sum(), backend=backend)(x).backward()
        return graphs

    alone = capture()
    with beside(_decompose):
        expect(capture() == alone, "a capture used the other thread's decompositions")
    expect(capture() == alone, "the operators were left changed")


@scenario("dispatch-cache", symptom="changed size during iteration")
def new_operator_while_export_begins() -> None:
    def export(pause: Pause) -> None:
        with activities.pausing_at(pause, lambda frame: frame.f_code.co_name == "_uncache_dispatch"):
            activities.export(bool)

    make_fx(lambda x: x.sin(), tracing_mode="symbolic")(X)
    with beside(export):
        expect_close(make_fx(lambda x: x.lgamma(), tracing_mode="symbolic")(X)(X), X.lgamma())


@scenario("aot-switches", symptom="no <class 'TypeError'>")
def cuda_rng_setter_during_compile() -> None:
    def analyse(pause: Pause) -> None:
        @torch.compiler.allow_in_graph
        def identity(x: Any) -> Any:
            if torch.cuda.set_rng_state is not setter:
                pause()
            return x * 1

        torch.compile(lambda x: identity(x), backend="aot_eager")(X)

    setter = torch.cuda.set_rng_state
    with beside(analyse), expect_error(TypeError):
        torch.cuda.set_rng_state()  # The real one wants an argument; AOTAutograd's mock takes anything.


@scenario("aot-switches", symptom=FX_HOOKS)
def crossed_aot_traces_restore_anomaly_mode() -> None:
    def trace_ahead_of_time(pause: Pause) -> None:
        from torch._functorch.aot_autograd import aot_export_module

        inner = activities.pausing_identity(pause)
        graph = torch.fx.Graph()
        graph.output((graph.call_function(inner, (graph.placeholder("x"),)),))
        aot_export_module(torch.fx.GraphModule(torch.nn.Module(), graph), (X,), trace_joint=False)

    with beside(activities.compile_aot) as finish:
        trace_ahead_of_time(finish)
    expect(not torch.is_anomaly_enabled(), "anomaly detection stays on")


@scenario("aot-switches", symptom="anomaly detection is on")
def compile_leaves_anomaly_mode_off_for_others() -> None:
    """With it on, a third thread could freeze the process, which no scenario could then report."""

    def backward_traces() -> list[str | None]:
        graphs = list[Any]()
        backend = activities.aot_backend(lambda graph, inputs: (graphs.append(graph), graph.forward)[1])
        torch.compile(lambda x: (x.sin() * x).exp().sum(), backend=backend)(
            X.clone().requires_grad_()
        ).backward()
        return [node.stack_trace for node in graphs[0].graph.nodes if node.op == "call_function"]

    alone, call = backward_traces(), warm_call()
    with beside(activities.compile_aot):
        expect(not torch.is_anomaly_enabled(), "anomaly detection is on for every thread")
        call()
    beside_others = backward_traces()
    expect(all(alone) and beside_others == alone, f"the backward graph's stack traces are {beside_others}")


@scenario("aot-switches", symptom=f"anomaly detection is on|{FX_FLAG}")
def second_thread_arrives_in_anomaly_mode() -> None:
    def arrive() -> None:
        found.append(Task(lambda: (call(), torch.is_anomaly_enabled())[1]).result())

    call, found = warm_call(), list[bool]()
    activities.compile_aot(arrive)
    expect(found and not any(found), "anomaly detection is on for every thread")
    expect(torch.is_anomaly_check_nan_enabled(), "the check for NaNs stays off")


@scenario("fx-hooks", symptom=FX_STATE)
def interrupted_captures_leave_nothing_behind() -> None:
    def interrupt() -> None:
        raise KeyboardInterrupt

    before = (dict(vars(torch.nn.Module)), math.pow, max, torch.backends.mkldnn.enabled)
    with beside(activities.symbolic_trace):
        for capture in (activities.symbolic_trace, activities.export, lambda stop: make_fx(Pausing(stop))(X)):
            with expect_error(KeyboardInterrupt):
                capture(interrupt)
        with expect_error(KeyboardInterrupt):
            torch.compile(lambda x: x.tan(), backend=Backend(on_compile=interrupt))(X)
    expect(
        (dict(vars(torch.nn.Module)), math.pow, max, torch.backends.mkldnn.enabled) == before, "state stays"
    )
    expect(not torch.compiler.is_compiling(), "is_compiling() stays true")
    Task(warm_call).result()
