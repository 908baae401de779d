"""What the stress test draws from. Each operation returns a description of its graph and its values."""

from __future__ import annotations

import builtins
import copy
import io
import math
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

from torchfix_fx.check.harness import Backend

X = torch.linspace(-1, 1, 8).view(2, 4)


class Net(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU(), torch.nn.LayerNorm(4))

    def forward(self, x: Any) -> Any:
        return self.body(x).sin() / math.sqrt(x.shape[-1]) * max(2, 3)


class Branching(torch.nn.Module):
    def forward(self, x: Any) -> Any:
        return torch.cond(x.sum() > 1, lambda x: x.sin(), lambda x: x.cos(), (x,))


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def _values(*tensors: Any) -> list[list[float]]:
    return [[round(value, 4) for value in tensor.flatten().tolist()] for tensor in tensors]


def _describe(module: Any, run: Any = None) -> object:
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    nodes = [
        (
            node.op,
            getattr(node.target, "__name__", node.target),
            list(node.meta.get("nn_module_stack", {}).values()),
        )
        for graph in graphs
        for node in graph.nodes
    ]
    return nodes, _values((run or module)(X))


def _new_function(net: Net) -> Any:
    """A function that Dynamo has not seen, so that it compiles."""

    def step(x: Any) -> Any:
        return net(x).square().sum(), torch.compiler.is_dynamo_compiling()

    return FunctionType(step.__code__.replace(), globals(), closure=step.__closure__)


def prepare() -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    net, backend, archive = Net(), Backend("aot_eager"), io.BytesIO()
    warm = torch.compile(net, backend=backend, fullgraph=True)
    torch.export.save(torch.export.export(copy.deepcopy(net), (X,)), archive)

    def exported(model: Any, strict: bool) -> Any:
        return torch.export.export(copy.deepcopy(model), (X,), strict=strict)  # Export swaps the weights.

    def describe_program(program: Any) -> object:
        return _describe(program.graph_module, program.module())

    def save_and_load() -> object:
        again = io.BytesIO()
        torch.export.save(torch.export.load(io.BytesIO(archive.getvalue())), again)
        return describe_program(torch.export.load(io.BytesIO(again.getvalue())))

    def eager_flex_attention() -> object:
        q = torch.linspace(-1, 1, 128).view(1, 1, 8, 16).requires_grad_(torch.__version__ < "2.6")
        bias = torch.linspace(0, 1, 8, requires_grad=not q.requires_grad)
        return _values(flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score + bias[j]))

    def compile_and_train() -> object:
        x = X.clone().requires_grad_()
        loss, compiled = torch.compile(_new_function(net), backend="aot_eager")(x)
        return compiled, _values(loss, *torch.autograd.grad(loss, x))

    def warm_call() -> object:
        runs = len(backend.runs)
        return _values(warm(X)), len(backend.runs) > runs, len(backend.compiles)

    def eager() -> object:
        flags = (
            torch.compiler.is_compiling(),
            is_in_torch_dispatch_mode(),
            torch.fx._symbolic_trace.is_fx_tracing(),
        )
        return _values(net(X)), flags, repr(math.pow(2, 3))

    def record_operators() -> object:
        with Recorder() as recorder:
            net(X)
        return recorder.seen

    swap_cos = {torch.ops.aten.cos.default: lambda x: x.sinh()}
    return {
        "symbolic_trace": lambda: _describe(torch.fx.symbolic_trace(net)),
        "make_fx": lambda: _describe(make_fx(net)(X)),
        "make_fx cond": lambda: _describe(make_fx(Branching(), tracing_mode="symbolic")(X)),
        "make_fx decompositions": lambda: _describe(make_fx(Branching(), swap_cos)(X)),
        "export": lambda: describe_program(exported(net, strict=False)),
        "export cond": lambda: describe_program(exported(Branching(), strict=False)),
        "export strict": lambda: describe_program(exported(net, strict=True)),
        "run_decompositions": lambda: describe_program(exported(net, strict=False).run_decompositions()),
        "export save and load": save_and_load,
        "cond": lambda: _values(Branching()(X)),
        "flex_attention": eager_flex_attention,
        "compile and train": compile_and_train,
        "warm call": warm_call,
        "eager": eager,
        "dispatch mode": record_operators,
    }


def global_state() -> dict[str, object]:
    return {
        **{f"nn.Module.{name}": value for name, value in vars(torch.nn.Module).items()},
        **{f"math.{name}": value for name, value in vars(math).items() if callable(value)},
        "math's class": type(math) is type(os),
        "max and min": (builtins.max, builtins.min),
        "torch.cuda.set_rng_state": torch.cuda.set_rng_state,
        "backends": (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        "anomaly detection": torch.is_anomaly_enabled(),
        "default dtype": torch.get_default_dtype(),
        "FX tracing": (torch.fx._symbolic_trace.is_fx_tracing(), torch.fx._symbolic_trace.CURRENT_PATCHER),
        "node metadata": (
            torch.fx.traceback.has_preserved_node_meta(),
            dict(torch.fx.traceback.current_meta),
        ),
        "is_compiling": torch.compiler.is_compiling(),
        "dispatch mode": is_in_torch_dispatch_mode(),
        "code loader": torch.fx.graph_module._forward_from_src,
        "linear's kernels": dict(torch.ops.aten.linear.default.py_kernels),
        "Dynamo's config": torch._dynamo.config.get_hash(),
        "AOTAutograd's config": torch._functorch.config.get_hash(),
        "environment": dict(os.environ),
    }
