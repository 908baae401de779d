"""What else a server does from its threads: reset, build with Inductor, script and convert."""

from __future__ import annotations

import contextlib
import gc
import inspect
import io
import sys
import threading
import weakref
from functools import partial
from typing import Any

import torch

from torchfix_fx.check.harness import (
    WAIT_SECONDS,
    Backend,
    Pause,
    Task,
    allow_several_shapes_at_once,
    beside,
    expect,
    expect_close,
    library,
    needs,
    scenario,
    wait,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import Pausing, X
from torchfix_fx.check.symptoms import CRASH, HANG, SPOILT_COMPILE, WRONG_VALUES

GROUP = "serving"


@scenario("safe-reset", limit=torch.__version__ < "2.7", symptom=f"the guards were freed|{CRASH}")
def reset_while_a_guard_is_evaluated() -> None:
    def call(pause: Pause) -> None:
        with activities.pausing_at(pause, lambda frame: frame.f_code.co_name == "check_slowly"):
            expect_close(compiled(X), X * 2)

    def check_slowly(_: object) -> bool:
        return True

    def double(x: Any) -> Any:
        return x * 2

    backend = Backend()
    compiled = torch.compile(double, backend=backend)
    compiled(X)
    (entry,) = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(double.__code__)
    manager = getattr(entry, "guard_manager", None) or entry.check_fn
    with contextlib.suppress(TypeError):
        manager.root.add_lambda_guard(check_slowly, ["slow"])
    with contextlib.suppress(TypeError):  # Later releases also want the user's stack.
        manager.root.add_lambda_guard(check_slowly, ["slow"], None)
    guards = weakref.ref(manager)
    del entry, manager
    with beside(call):
        torch.compiler.reset()
        gc.collect()
        expect(guards() is not None, "the guards were freed while another thread evaluated them")
    expect_close(compiled(X), X * 2)
    expect(len(backend.compiles) == 2, f"{len(backend.compiles)} compiles, where the reset calls for 2")


@scenario(
    "safe-reset",
    limit=torch.__version__ < "2.7",
    symptom=f"{CRASH}|{HANG}|{SPOILT_COMPILE}|changed size|Cache|name '__compiled_fn|unknown opcode|KeyError: <class",
)
def resets_while_serving() -> None:
    def serve(rows: int) -> None:
        x = X.repeat(rows, 1)
        while not done.is_set():
            expect_close(compiled(x), layer(x))
            served.release()

    layer, backend, done, served = torch.nn.Linear(4, 4), Backend(), threading.Event(), threading.Semaphore(0)
    compiled = torch.compile(lambda x: layer(x), backend=backend, dynamic=False)
    allow_several_shapes_at_once()
    sys.setswitchinterval(1e-5)
    servers = [Task(serve, rows) for rows in (2, 3)]
    for round_number in range(1, 61):  # Stock torch survives a dozen in one run of eight.
        while len(backend.compiles) < round_number and all(each.thread.is_alive() for each in servers):
            expect(served.acquire(timeout=WAIT_SECONDS), "hung: nothing is served")
        torch.compiler.reset()
    done.set()
    for server in servers:
        server.result()


@scenario("inductor-first-use", fresh=True, symptom="registered twice")
def inductor_registers_its_patterns_once() -> None:
    from torch._inductor import compile_fx  # noqa: F401
    from torch._inductor.pattern_matcher import init_once_fakemode

    pauses, runs = list[Pause](), list[None]()

    @init_once_fakemode
    def lazy_init(input_device: object = None) -> None:
        runs.append(None)
        if pauses:
            pauses.pop()()

    with beside(lambda pause: (pauses.append(pause), lazy_init())):
        second = Task(lazy_init)
        second.wait_until_inside("wait")
    second.result()
    expect(len(runs) == 1, "the patterns were registered twice")


@scenario("inductor-lowering", symptom="allow_indexing stays on")
def lowerings_cross() -> None:
    from torch._inductor import compile_fx, ir  # noqa: F401
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch._subclasses.fake_tensor import FakeTensorMode

    def lower(pause: Pause) -> None:
        def sets_the_layout_flag(frame: Any) -> bool:
            patcher: Any = frame.f_locals.get("self") if frame.f_code.co_name == "__enter__" else None
            return type(patcher).__name__ == "_patch" and patcher.attribute == "allow_indexing"

        with FakeTensorMode() as mode:
            x = torch.ones(4, 4)
            graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: (x.sin().sum(0).cos(),))(x)
            lowering = GraphLowering(graph, example_inputs=[x])
            pausing = activities.pausing_at(pause, sets_the_layout_flag, "return")
            with V.set_fake_mode(mode), V.set_graph_handler(lowering), pausing:
                lowering.run(x)

    first_has_ended = threading.Event()
    with beside(lower):
        second = Task(lower, partial(wait, first_has_ended))
        second.wait_until_inside("wait")
    first_has_ended.set()
    second.result()
    expect(not ir.FlexibleLayout.allow_indexing, "FlexibleLayout.allow_indexing stays on")


@scenario("torchscript-turns", symptom="Can't redefine method")
def scripting_during_scripting() -> None:
    def script(pause: Pause) -> None:
        with activities.pausing_at(
            pause, lambda frame: frame.f_code.co_name == "create_methods_and_properties_from_stubs"
        ):
            scripted = torch.jit._script.script(model)
        expect_close(scripted(X), model(X))

    model = torch.nn.Linear(4, 4)
    with beside(script):
        second = Task(script, bool)
        second.wait_until_inside("wait")
    second.result()


def _to_onnx(model: Any, **options: Any) -> list[str]:
    onnx, file = library("onnx"), io.BytesIO()
    if options.get("dynamo"):
        proto = torch.onnx.export(model.eval(), (X,), verbose=False, **options).model_proto
    else:
        torch.onnx.export(model.eval(), (X,), file, **options)
        proto = onnx.load_from_string(file.getvalue())
    return [node.op_type for node in proto.graph.node]


class Head(Pausing):
    """Like many detectors, it takes another path when it is being exported."""

    def forward(self, x: Any) -> Any:
        self.pause()
        return x.sigmoid() if torch.onnx.is_in_onnx_export() else x.neg()


@scenario("onnx-torchscript", symptom=WRONG_VALUES)
def old_onnx_export_during_another() -> None:
    library("onnx")
    with beside(lambda pause: _to_onnx(Head(pause), dynamo=False)) as finish:
        expect_close(Head(bool)(X), -X)
        second = Task(partial(_to_onnx, Head(bool), dynamo=False))
        second.wait_until_inside("wait")
        expect(finish() == second.result() == ["Sigmoid"], "the graphs differ")


@scenario("onnx-flag", symptom=WRONG_VALUES)
def onnx_export_outlasts_another() -> None:
    library("onnxscript")
    needs(torch.__version__ >= "2.8", "is_in_onnx_export() for the newer exporter")
    with beside(lambda pause: _to_onnx(Head(pause), dynamo=True)) as finish:
        expect_close(Head(bool)(X), -X)
        expect(_to_onnx(Head(bool), dynamo=True) == finish() == ["Sigmoid"], "the graphs differ")


@scenario("onnx-translation", symptom="ConversionError")
def onnx_translations_cross() -> None:
    def convert(model: Any, pause: Pause) -> list[str]:
        with activities.pausing_at(
            pause, lambda frame: frame.f_code.co_name == "aten_" + type(model).__name__.lower()
        ):
            return _to_onnx(model, dynamo=True)

    library("onnxscript")
    first_has_ended = threading.Event()
    with beside(partial(convert, torch.nn.Sigmoid())) as finish:
        second = Task(convert, torch.nn.Tanh(), partial(wait, first_has_ended))
        second.wait_until_inside("wait")
        first = finish()
    first_has_ended.set()
    expect((first, second.result()) == (["Sigmoid"], ["Tanh"]), "the graphs have each other's nodes")


@scenario("triton-autotune", symptom="'NoneType' object is not a mapping")
def autotuned_calls_cross() -> None:
    triton = library("triton")
    needs("do_bench" in inspect.signature(triton.autotune).parameters, "a way to tune without a GPU")

    class Kernel:
        arg_names = ("size", "pause")
        fn = staticmethod(lambda: None)

        def run(self, size: int, pause: Pause, **options: object) -> int:
            pause()
            return size

    def call(size: int, pause: Pause) -> None:
        expect(tuned.run(size, pause) == size, "it ran with other arguments")

    configs = [triton.Config({"BLOCK": block}) for block in (1, 2)]
    tuned = triton.autotune(configs, ["size"], do_bench=lambda run, quantiles: (run(), [1.0])[1])(Kernel())
    with beside(partial(call, 1)):
        call(2, bool)
