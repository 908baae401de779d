"""Things for the other thread to be in the middle of. Each calls `pause` there, and checks its own result."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torchfix_fx.check.harness import Backend, Pause, expect, expect_close, needs

X = torch.arange(1.0, 5.0)
_here = threading.local()


class Pausing(torch.nn.Module):
    """Calls `pause`, then its layer."""

    def __init__(self, pause: Pause, layer: Any = None) -> None:
        super().__init__()
        self.pause, self.layer = pause, layer or torch.nn.Linear(4, 4)

    def forward(self, x: Any) -> Any:
        self.pause()
        return self.layer(x)


def node_kinds(graph_module: Any) -> list[str]:
    return [node.op for node in graph_module.graph.nodes]


def symbolic_trace(pause: Pause, layer: Any = None) -> None:
    model = Pausing(pause, layer)
    traced = torch.fx.symbolic_trace(model)
    expect(node_kinds(traced) == ["placeholder", "call_module", "output"], f"traced {node_kinds(traced)}")
    expect_close(traced(X), model.layer(X))


def export(pause: Pause) -> None:
    model = Pausing(pause)
    expect_close(torch.export.export(model, (X,), strict=False).module()(X), model.layer(X))


def compile_backend(pause: Pause) -> None:
    backend = Backend(on_compile=pause)
    expect_close(torch.compile(lambda x: x.cos(), backend=backend)(X), X.cos())
    expect(backend.runs, "ran uncompiled")


def compiled_call(pause: Pause, **options: Any) -> None:
    expect_close(torch.compile(lambda x: x.cos(), backend=Backend(on_run=pause), **options)(X), X.cos())


def pausing_identity(pause: Pause, only_eager: bool = False) -> Any:
    """A tensor function that pauses while make_fx records it."""
    _here.pause = pause  # Dynamo may run another thread's copy of the function below.

    @torch.compiler.allow_in_graph
    def identity(x: Any) -> Any:
        if get_proxy_mode() is not None and not (only_eager and torch._guards.TracingContext.try_get()):
            _here.pause()
        return x * 1

    return identity


def compile_aot(pause: Pause) -> None:
    identity, x = pausing_identity(pause), X.clone().requires_grad_()

    def function_of_the_other_thread(x: Any) -> Any:
        return identity(x).cos()

    expect_close(torch.compile(function_of_the_other_thread, backend="aot_eager")(x), X.cos())


def eager_flex_attention(pause: Pause) -> None:
    from torch.nn.attention.flex_attention import flex_attention

    identity, bias = pausing_identity(pause, only_eager=True), torch.linspace(0, 1, 8, requires_grad=True)
    q = torch.linspace(-1, 1, 128).view(1, 1, 8, 16)
    out = flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: identity(score) + bias[j])
    expect_close(out, (q @ q.mT / 4 + bias).softmax(-1) @ q)


def needs_learned_flex_bias() -> None:
    needs(torch.__version__ >= "2.6", "gradients for tensors that score_mod captures")


def dispatch_mode(pause: Pause) -> None:
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        pause()


def aot_backend(bw_compiler: Any) -> Any:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=lambda graph, inputs: graph.forward, bw_compiler=bw_compiler)


@contextmanager
def pausing_at(
    pause: Pause, is_the_place: Callable[[FrameType], object], event: str = "call"
) -> Iterator[None]:
    """Pause this thread at the first call, or return, of a frame that passes the test."""

    def watch(frame: FrameType, happened: str, _: object) -> None:
        if happened == event and is_the_place(frame):
            sys.setprofile(None)
            pause()

    try:
        sys.setprofile(watch)
        yield
    finally:
        sys.setprofile(None)
