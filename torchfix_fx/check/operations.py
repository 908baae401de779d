"""What the stress test draws from. Each operation returns a description of its graph and its values."""

from __future__ import annotations

import copy
import importlib.util
import io
import math
import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

import torchfix_fx
from torchfix_fx.check.harness import Backend, expect
from torchfix_fx.check.scenarios.activities import Pausing

X = torch.linspace(-1, 1, 8).view(2, 4)
# How often an operation is drawn. The slow ones would otherwise leave no time for the rest.
OFTEN, SOMETIMES, SELDOM, RARELY = 100, 30, 6, 2
SHARED_SECONDS = 1.0  # For this long, threads get the same object to make the first call to.


class Operation(NamedTuple):
    weight: int
    run: Callable[[], object]


Operations = dict[str, Operation]


class Net(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = torch.nn.Linear(4, 4, bias=False)

    def forward(self, x: Any) -> Any:
        return self.body(x) / (math.sqrt(4) * max(2, 3))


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


def prepare() -> Operations:
    torch.manual_seed(0)
    net = Net()
    return _tracing(net) | _exporting(net) | _compiling(net) | _eager(net) | _with_libraries(net)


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


def _renewed(make: Callable[[], Any]) -> Callable[[], Any]:
    """Hands every thread the same object, and a new one from time to time."""
    latest = [(math.inf, make())]

    def get() -> Any:
        until, value = latest[0]
        if until == math.inf:
            latest[0] = (time.monotonic() + SHARED_SECONDS, value)
        elif time.monotonic() > until:
            latest[0] = (math.inf, make())
        return value

    return get


def _tracing(net: Net) -> Operations:
    whole = torch.nn.Sequential(net)  # FX can't pickle the annotations of Net.forward, which are strings.
    graphs = [torch.fx.symbolic_trace(each) for each in (whole, lambda x: x.sin() + 1)]
    saved = [pickle.dumps(graph) for graph in graphs]
    lazy_graph = _renewed(lambda: _LazyGraphModule(whole, copy.deepcopy(graphs[0].graph)))
    swap_cos = {torch.ops.aten.cos.default: lambda x: x.sinh()}

    def interrupt() -> None:
        raise KeyboardInterrupt

    def interrupted(trace: Callable[[Any], object]) -> Callable[[], object]:
        def run() -> object:
            with suppress(KeyboardInterrupt):
                trace(Pausing(interrupt, net))
            return torch.fx._symbolic_trace.is_fx_tracing(), is_in_torch_dispatch_mode(), _values(net(X))

        return run

    return {
        "symbolic_trace": Operation(OFTEN, lambda: _describe(torch.fx.symbolic_trace(net))),
        # torch keeps every graph that has a wrapped function, and each of them slows all later traces.
        "trace a wrapped function": Operation(
            SELDOM, lambda: _describe(torch.fx.symbolic_trace(lambda x: x / math.sqrt(x.shape[-1])))
        ),
        "make_fx": Operation(OFTEN, lambda: _describe(make_fx(net)(X))),
        "make_fx cond": Operation(
            SELDOM, lambda: _describe(make_fx(Branching(), tracing_mode="symbolic")(X))
        ),
        "make_fx decompositions": Operation(SELDOM, lambda: _describe(make_fx(Branching(), swap_cos)(X))),
        "pickle a graph": Operation(SOMETIMES, lambda: _values(pickle.loads(pickle.dumps(graphs[0]))(X))),
        "unpickle graphs": Operation(OFTEN, lambda: [_values(pickle.loads(each)(X)) for each in saved]),
        "copy a graph": Operation(SOMETIMES, lambda: _describe(copy.deepcopy(graphs[0]))),
        "first call of a graph": Operation(OFTEN, lambda: _values(lazy_graph()(X))),
        "interrupted trace": Operation(SOMETIMES, interrupted(torch.fx.symbolic_trace)),
        "interrupted make_fx": Operation(SOMETIMES, interrupted(lambda model: make_fx(model)(X))),
    }


def _exporting(net: Net) -> Operations:
    def exported(model: Any, strict: bool = False) -> Any:
        return torch.export.export(copy.deepcopy(model), (X,), strict=strict)  # Export swaps the weights.

    def describe(program: Any) -> object:
        return _describe(program.graph_module, program.module())

    def save(program: Any) -> bytes:
        torch.export.save(program, file := io.BytesIO())
        return file.getvalue()

    def save_and_load() -> object:
        again = save(torch.export.load(io.BytesIO(archive)))
        return describe(torch.export.load(io.BytesIO(again)))

    archive = save(exported(net))
    return {
        "export": Operation(SOMETIMES, lambda: describe(exported(net))),
        "export cond": Operation(SELDOM, lambda: describe(exported(Branching()))),
        "export strict": Operation(SELDOM, lambda: describe(exported(net, strict=True))),
        # However small the model, it goes through all of torch's operators, and takes as long as 15 exports.
        "run_decompositions": Operation(RARELY, lambda: describe(exported(net).run_decompositions())),
        "export save and load": Operation(SELDOM, save_and_load),
    }


def _compiling(net: Net) -> Operations:
    def step(x: Any) -> Any:
        return x @ x.T, torch.compiler.is_dynamo_compiling()

    def compile_anew(backend: Any, compile_it: Any = torch.compile) -> Any:
        """A function that Dynamo has not seen, so that it compiles."""
        return compile_it(FunctionType(step.__code__.replace(), globals()), backend=backend)

    def infer(compiled: Any) -> object:
        product, was_compiled = compiled(X)
        return was_compiled, _values(product)

    def train(compiled: Any) -> object:
        x = X.clone().requires_grad_()
        product, was_compiled = compiled(x)
        return was_compiled, _values(product, *torch.autograd.grad(product.sum(), x))

    def warm_call() -> object:
        runs = len(backend.runs)
        return _values(warm(X)), len(backend.runs) > runs, len(backend.compiles) <= 1 + len(resets)

    def until_it_is_compiled(step: Callable[[Any], Any]) -> object:
        fast, deadline = compile_anew("aot_eager", torchfix_fx.compile_in_background), time.monotonic() + 150
        _, *first_values = step(fast)
        while not (result := step(fast))[0]:
            expect(time.monotonic() < deadline, "the compile in the background never came")
            torchfix_fx.wait_for_compiles(0.1)
        return first_values, result

    def reset() -> None:
        resets.append(None)
        torch.compiler.reset()

    def interrupted_compile() -> object:
        def interrupt(graph: Any, inputs: Any) -> None:
            raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            compile_anew(interrupt)(X)
        return torch.compiler.is_compiling(), _values(net(X))

    backend, resets = Backend("aot_eager"), list[None]()
    warm, shared = (
        torch.compile(net, backend=backend, fullgraph=True),
        _renewed(lambda: compile_anew("aot_eager")),
    )
    operations = {
        "compile": Operation(SOMETIMES, lambda: infer(compile_anew("eager"))),
        "compile and train": Operation(SELDOM, lambda: train(compile_anew("aot_eager"))),
        "shared first step": Operation(SOMETIMES, lambda: train(shared())),
        "Inductor": Operation(RARELY, lambda: infer(compile_anew("inductor"))),
        "interrupted compile": Operation(SELDOM, interrupted_compile),
        "warm call": Operation(OFTEN, warm_call),
    }
    if torch.__version__ >= "2.7":
        operations["reset"] = Operation(RARELY, reset)
        operations["background compile"] = Operation(SELDOM, lambda: until_it_is_compiled(infer))
        operations["background compile and train"] = Operation(RARELY, lambda: until_it_is_compiled(train))
    return operations


def _eager(net: Net) -> Operations:
    def attend() -> object:
        q = torch.linspace(-1, 1, 128).view(1, 1, 8, 16).requires_grad_(torch.__version__ < "2.6")
        bias = torch.linspace(0, 1, 8, requires_grad=not q.requires_grad)
        return _values(flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score + bias[j]))

    def eager() -> object:
        tracing = torch.fx._symbolic_trace.is_fx_tracing()
        flags = (torch.compiler.is_compiling(), is_in_torch_dispatch_mode(), tracing)
        return (
            _values(net(X), *torch.autograd.grad(net(X).sum(), net.body.weight)),
            flags,
            repr(math.pow(2, 3)),
        )

    def record_operators() -> object:
        with Recorder() as recorder:
            net(X)
        return recorder.seen

    return {
        "cond": Operation(SELDOM, lambda: _values(Branching()(X))),
        "flex_attention": Operation(SELDOM, attend),
        "eager": Operation(OFTEN, eager),
        "dispatch mode": Operation(SOMETIMES, record_operators),
    }


def _with_libraries(net: Net) -> Operations:
    """Those that the installed libraries allow."""
    operations = {}
    if importlib.util.find_spec("transformers"):
        transformers, folder = importlib.import_module("transformers"), tempfile.TemporaryDirectory()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, n_positions=4, vocab_size=4)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder.name)

        def load() -> object:
            return _values(
                transformers.GPT2LMHeadModel.from_pretrained(folder.name)(torch.arange(2)[None]).logits
            )

        operations["load a model"] = Operation(SELDOM, load)
    if importlib.util.find_spec("onnxscript") and torch.__version__ >= "2.8":

        def convert() -> object:
            program = torch.onnx.export(copy.deepcopy(net).eval(), (X,), dynamo=True, verbose=False)
            return [node.op_type for node in program.model_proto.graph.node]

        operations["ONNX"] = Operation(RARELY, convert)
    return operations
