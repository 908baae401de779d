"""Compiles in the background, and changes to a model during a compile."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

import torchfix_fx
from torchfix_fx.check.harness import (
    WAIT_SECONDS,
    Backend,
    Pause,
    Task,
    beside,
    expect,
    expect_close,
    idle_thread,
    needs,
    scenario,
    wait,
)

GROUP = "background"
WAITED = "the request waited for its compile"
X = torch.arange(4.0)


def _answers_before_its_compile(compile_it: Callable[..., Any]) -> None:
    needs(torch.__version__ >= "2.7", "torch 2.7 or later")
    caller, has_answered = threading.current_thread(), threading.Event()

    def stand_still() -> None:
        expect(threading.current_thread() is not caller, WAITED)
        wait(has_answered)

    backend = Backend("aot_eager", on_compile=stand_still)
    fast = compile_it(lambda x: x.sin() + 1, backend=backend, fullgraph=True)
    expect_close(fast(X), X.sin() + 1)
    has_answered.set()
    expect(torchfix_fx.wait_for_compiles(WAIT_SECONDS), "hung: the compile never ended")
    expect_close(fast(X), X.sin() + 1)
    backend.expect(compiles=1, runs=1)


@scenario("background-worker", symptom=WAITED)
def request_with_a_new_shape() -> None:
    _answers_before_its_compile(torchfix_fx.compile_in_background)


@scenario("background-compile", symptom=WAITED)
def request_with_a_new_shape_in_a_library() -> None:
    _answers_before_its_compile(torch.compile)


@scenario("steady-compiles", symptom="wrong values|Guard failed")
def eval_during_another_threads_compile() -> None:
    needs(torch.__version__ >= "2.7", "torch 2.7 or later")
    model, compiled = torch.nn.Dropout(1.0), list[Any]()

    def first_call(pause: Pause) -> None:
        compiled.append(torch.compile(lambda x: model(x) + 1, backend=backend))
        backend.on_compile = pause
        compiled[0](X)

    backend = Backend()
    with beside(first_call):
        model.eval()
    runs = len(backend.runs)
    expect_close(compiled[0](X), X + 1)
    expect(len(backend.runs) == runs + 1, "it ran uncompiled")


@scenario("steady-compiles")
def dynamic_number_moves_during_a_compile() -> None:
    needs(torch.__version__ >= "2.7", "torch 2.7 or later")

    def count() -> None:
        state.step += 1

    state, backend = SimpleNamespace(step=10), Backend(on_compile=count)
    compiled = torch.compile(lambda x: x + state.step, backend=backend, dynamic=True)
    idle_thread()
    for _ in range(2):
        expect_close(compiled(X), X + 11)
    backend.expect(compiles=1, runs=2)


@scenario("steady-compiles", symptom="wrong values|Guard failed")
def number_changes_between_two_reads_of_a_trace() -> None:
    from torch._dynamo.comptime import comptime

    def change(_: object) -> None:
        Task(setattr, state, "scale", 10).result()

    def scale_twice(x: Any) -> Any:
        x = x * state.scale
        comptime(change)
        return x + state.scale

    needs(torch.__version__ >= "2.7", "torch 2.7 or later")
    state, compiled = SimpleNamespace(scale=2), torch.compile(scale_twice, backend="eager")
    idle_thread()
    compiled(X)
    expect_close(compiled(X), X * 10 + 10)
