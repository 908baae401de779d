"""Races on what torch builds at first use, or changes in passing."""

from __future__ import annotations

import ast
import gc
import inspect
import itertools
import sys
from types import FrameType
from typing import Any

import torch

from torchfix_fx.check.harness import Backend, Pause, Task, beside, expect, expect_close, needs, scenario
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import X
from torchfix_fx.check.symptoms import COUNTS

GROUP = "capture"


@scenario("operator-lookup", symptom="the operator has two objects")
def first_lookups_of_an_operator() -> None:
    def look_up(pause: Pause) -> Any:
        with activities.pausing_at(pause, lambda frame: frame.f_code.co_name == "_get_packet"):
            return namespace.double

    torch.compile(lambda x: x + 1, backend="eager")(X)
    operators, namespace = torch.library.Library("torchfix_fx", "FRAGMENT"), torch.ops.torchfix_fx
    operators.define("double(Tensor x) -> Tensor")
    vars(namespace).pop("double", None)
    with beside(look_up) as finish:
        second = Task(look_up, bool)
        second.wait_until_inside("once")
        expect(finish() is second.result(), "the operator has two objects")


@scenario("buffer-hooks", symptom="mutated during iteration")
def buffer_registered_as_an_export_ends() -> None:
    def build(pause: Pause) -> None:
        def hook(module: object, name: str, buffer: object) -> None:
            if name == "built":
                pause()

        for each in (hook, lambda *_: None):
            torch.nn.modules.module.register_module_buffer_registration_hook(each)
        layer = torch.nn.Module()
        layer.register_buffer("built", X)
        expect_close(layer.built, X)

    with beside(activities.export) as finish_export, beside(build):
        finish_export()


@scenario("graph-code", symptom="the other's source")
def graphs_get_file_names_of_their_own() -> None:
    def trace(pause: Pause) -> Any:
        def between_reading_and_counting(frame: FrameType, event: str, _: object) -> Any:
            if frame.f_code.co_name != "_get_key":
                return None
            if "key" in frame.f_locals:
                sys.settrace(None)
                pause()
            return between_reading_and_counting

        sys.settrace(between_reading_and_counting)  # Only without the GIL can a thread be overtaken there.
        return torch.fx.GraphModule({}, graphs[0])

    graphs = [torch.fx.symbolic_trace(each).graph for each in (lambda x: x.sin(), lambda x: x.cos())]
    for graph in graphs:
        graph._co_fields = {}
    with beside(trace) as finish:
        second = Task(torch.fx.GraphModule, {}, graphs[1])
        second.wait_until_inside("one_key_each", "acquire")
        sources = [inspect.getsource(each.forward) for each in (finish(), second.result())]
    expect("sin" in sources[0] and "cos" in sources[1], "a graph has the other's source")


@scenario("reset-backends", symptom="changed size during iteration")
def compile_called_during_a_reset() -> None:
    def reset(pause: Pause) -> None:
        def backend(graph: Any, inputs: Any) -> Any:
            return graph

        vars(backend)["reset"] = pause
        torch.compile(lambda x: x + 1, backend=backend)(X)
        torch.compiler.reset()

    with beside(reset):
        compiled = torch.compile(lambda x: x + 2, backend=lambda graph, inputs: graph)
    expect_close(compiled(X), X + 2)


@scenario("reset-backends", symptom="in clear|Cannot clear callbacks|_backward_impl")
def reset_during_a_backward_compile() -> None:
    def train(pause: Pause) -> None:
        backend = activities.aot_backend(lambda graph, inputs: (pause(), graph.forward)[1])
        x = X.clone().requires_grad_()
        torch.compile(lambda x: x.sin().sum(), backend=backend)(x).backward()
        expect_close(x.grad, X.cos())

    with beside(train):
        torch.compiler.reset()


@scenario("source-parsing", symptom="recursion depth mismatch")
def source_is_read_on_two_threads() -> None:
    def read(pause: Pause) -> Any:
        def pause_in_the_parser(phase: str, _: object) -> None:
            if sys._getframe(1).f_code is ast.parse.__code__ and next(collections) == 20:
                pause()

        collections = itertools.count()
        gc.callbacks.append(pause_in_the_parser)
        gc.set_threshold(1)
        return torch._sources.parse_def(scenario)

    needs((3, 11) <= sys.version_info < (3, 11, 8), "Python with this fault")
    with beside(read) as finish:
        gc.callbacks.pop()
        other = torch._sources.parse_def(expect)
        names = [each.ast.body[0].name for each in (finish(), other)]
    expect(names == ["scenario", "expect"], f"read {names}")


@scenario("skip-rules", symptom=COUNTS)
def skipped_frames_stay_skipped() -> None:
    class Scale(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            return x * 2

    def choose(x: Any) -> Any:
        return torch.cond(x.abs().sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    def compile_a_cond(pause: Pause) -> None:
        """Dynamo sets its skip rules aside while it flattens what a branch returns."""
        with activities.pausing_at(pause, lambda frame: rules._force_inline_flag):
            expect_close(torch.compile(choose, backend="eager")(X), X.sin())

    torch.compiler.reset()
    rules = torch._dynamo.trace_rules
    needs(hasattr(rules, "_force_inline"), "way to set the skip rules aside")
    backend = Backend()
    model = torch.compile(Scale(), backend=backend)
    with beside(compile_a_cond):
        first_call = Task(model, X)
        first_call.wait_until_inside("__call__")
    expect_close(first_call.result(), X * 2)
    torch.compile(Scale(), backend="eager")(X)  # This passes through the same frames of nn.Module.
    expect_close(model(X), X * 2)
    backend.expect(compiles=1, runs=2)
