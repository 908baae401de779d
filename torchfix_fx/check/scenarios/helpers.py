"""A block reaches its helpers: the threads that are started inside it, and the jobs that are submitted there."""

from __future__ import annotations

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any

import torch
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import make_fx

from torchfix_fx.check.harness import (
    WAIT_SECONDS,
    Backend,
    Task,
    expect,
    expect_close,
    expect_error,
    library,
    needs,
    scenario,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import X

GROUP = "harmless"


def _device_of_a_new_layer() -> str:
    return str(torch.nn.Linear(4, 4).weight.device)


def _expect_devices(inside: str, after: str) -> None:
    expect((inside, after) == ("meta", "cpu"), f"layers are on {inside} in the block, and {after} after it")


@scenario()
def empty_weights_reach_a_new_thread() -> None:
    with library("accelerate").init_empty_weights():
        inside = Task(_device_of_a_new_layer).result()
    _expect_devices(inside, after=Task(_device_of_a_new_layer).result())


@scenario()
def empty_weights_reach_a_new_executor() -> None:
    with library("accelerate").init_empty_weights():
        pool = ThreadPoolExecutor(1)
        inside = pool.submit(_device_of_a_new_layer).result(WAIT_SECONDS)
    _expect_devices(inside, after=pool.submit(_device_of_a_new_layer).result(WAIT_SECONDS))


@scenario()
def empty_weights_reach_an_older_executor() -> None:
    accelerate, pool = library("accelerate"), ThreadPoolExecutor(1)
    pool.submit(_device_of_a_new_layer).result(WAIT_SECONDS)  # This starts its worker.
    with accelerate.init_empty_weights():
        inside = pool.submit(_device_of_a_new_layer).result(WAIT_SECONDS)
    _expect_devices(inside, after=pool.submit(_device_of_a_new_layer).result(WAIT_SECONDS))


@scenario()
def empty_weights_reach_an_older_thread_pool() -> None:
    accelerate = library("accelerate")
    with ThreadPool(1) as pool:
        with accelerate.init_empty_weights():
            inside = pool.apply_async(_device_of_a_new_layer).get(WAIT_SECONDS)
            mapped = pool.starmap_async(_device_of_a_new_layer, [()] * 2).get(WAIT_SECONDS)
        _expect_devices(inside, after=pool.apply_async(_device_of_a_new_layer).get(WAIT_SECONDS))
    expect(mapped == ["meta", "meta"], f"mapped jobs built their layers on {mapped}")


@scenario()
def empty_weights_reach_asyncio_to_thread() -> None:
    async def build() -> str:
        return await asyncio.wait_for(asyncio.to_thread(_device_of_a_new_layer), WAIT_SECONDS)

    async def main() -> None:
        await build()  # This starts the loop's worker.
        with accelerate.init_empty_weights():
            inside = await build()
        _expect_devices(inside, after=await build())

    accelerate = library("accelerate")
    asyncio.run(main())


@scenario()
def trace_records_the_parameters_of_its_helper() -> None:
    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.gain, self.bias = torch.nn.Parameter(torch.ones(4)), torch.nn.Linear(4, 4)

        def weights(self) -> tuple[Any, Any]:
            return self.gain.exp(), self.bias(X)  # No proxy goes in, so only the hooks can record these.

        def forward(self, x: Any) -> Any:
            gain, bias = Task(self.weights).result()
            return x * gain + bias

    model = Model()
    traced = torch.fx.symbolic_trace(model)
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, 0.5)
    expect_close(traced(X), X * math.exp(0.5) + 5.5)


@scenario()
def trace_records_the_math_of_its_helper() -> None:
    def root_of_length(inputs: list[Any]) -> Any:
        return math.sqrt(inputs[0].shape[0])  # The proxy is in none of this thread's variables.

    def normalise(x: Any) -> Any:
        return x / Task(root_of_length, [x]).result()

    traced = torch.fx.symbolic_trace(normalise)
    expect_close(traced(X), X / 2)
    expect_close(traced(torch.full((9,), 6.0)), torch.full((9,), 2.0))


@scenario()
def export_gives_its_builtins_to_its_helper() -> None:
    needs(torch.__version__ >= "2.8", "tensor max in export")

    def use_them() -> None:
        # Python's own max and min can't compare these tensors, and its pow gives a float.
        expect_close(max(X, X.flip(0)), torch.tensor([4.0, 3.0, 3.0, 4.0]))
        expect_close(min(X, X.flip(0)), torch.tensor([1.0, 2.0, 2.0, 1.0]))
        powers.append(math.pow(2, 3))

    powers: list[float] = []
    activities.export(lambda: Task(use_them).result())
    powers.append(Task(math.pow, 2, 3).result())
    expect(repr(powers) == "[8, 8.0]", f"in and after the export, pow gave {powers}")


@scenario()
def annotation_reaches_a_helper() -> None:
    needs(hasattr(traceback, "annotate"), "annotate")
    with traceback.preserve_node_meta(), traceback.annotate({"part": "encoder"}):
        graph = Task(make_fx(lambda x: x.sin()), X).result().graph
    found = [node.meta.get("custom") for node in graph.nodes if node.op == "call_function"]
    expect(found == [{"part": "encoder"}], f"the annotations are {found}")


@scenario()
def error_on_graph_break_reaches_a_helper() -> None:
    needs(hasattr(torch._dynamo, "error_on_graph_break"), "error_on_graph_break")

    def in_two_graphs(x: Any) -> Any:
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    with torch._dynamo.error_on_graph_break(True), expect_error(torch._dynamo.exc.Unsupported, "graph_break"):
        Task(torch.compile(in_two_graphs, backend="eager"), X).result()


@scenario()
def config_block_of_a_worker_reaches_its_helper() -> None:
    needs(torch.__version__ < "2.12", "settings that are shared")

    def serve_ten_shapes() -> None:
        for size in range(2, 12):
            expect_close(compiled(torch.ones(size)), torch.full((size,), 2.0))

    def handle_request() -> None:
        with torch._dynamo.config.patch(cache_size_limit=16):
            Task(serve_ten_shapes).result()

    backend = Backend()
    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=False)
    Task(handle_request).result()
    backend.expect(compiles=10, runs=10)


class _PooledBackend:
    """Runs each graph on a worker, which the first call starts."""

    def __init__(self) -> None:
        self.pool, self.ran = ThreadPoolExecutor(1), list[Any]()

    def __call__(self, graph: Any, inputs: Any) -> Any:
        def run(*args: Any) -> Any:
            self.ran.append(graph)
            return self.pool.submit(graph, *args).result(WAIT_SECONDS)

        return run


@scenario()
def graph_finds_its_module_on_a_pool_thread() -> None:
    needs(hasattr(torch._dynamo.decorators, "leaf_function"), "leaf_function")
    call_module = torch._dynamo.decorators.leaf_function(lambda module, x: (module(x),))
    call_module.register_fake(lambda module, x: (torch.empty_like(x),))
    backend, tanh, sigmoid = _PooledBackend(), torch.nn.Tanh(), torch.nn.Sigmoid()
    compiled_tanh = torch.compile(lambda x: call_module(tanh, x)[0], backend=backend)
    compiled_sigmoid = torch.compile(lambda x: call_module(sigmoid, x)[0], backend=backend)
    for _ in range(2):
        expect_close(compiled_tanh(X), X.tanh())
        expect_close(compiled_sigmoid(X), X.sigmoid())
    expect(len(backend.ran) == 4, f"{len(backend.ran)} of 4 calls ran compiled")


@scenario()
def graph_finds_its_stream_on_a_pool_thread() -> None:
    needs(torch.__version__ >= "2.10", "table of external objects")

    def on_stream(x: Any, stream: Any) -> Any:
        with stream:
            return x.sin()

    backend, stream = _PooledBackend(), torch.Stream(device="cpu")
    compiled = torch.compile(on_stream, backend=backend, fullgraph=True)
    for _ in range(2):
        expect_close(compiled(X, stream), X.sin())
    used_the_table = ["get_external_object_by_index" in graph.code for graph in backend.ran]
    expect(used_the_table == [True, True], f"of two calls, these used the table: {used_the_table}")
