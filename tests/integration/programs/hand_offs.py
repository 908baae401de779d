"""For each kind of block and each operation that it affects, hands the operation over in every way."""

import asyncio
import importlib
import importlib.util
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import torch
import torch._dynamo
from torch.fx import traceback

from torchfix_fx.check.harness import WAIT_SECONDS, Task

X = torch.arange(1.0, 5.0)
old_pool, old_thread_pool = ThreadPoolExecutor(1), ThreadPool(1)
old_pool.submit(bool).result(WAIT_SECONDS)


def on_a_started_thread(operation):
    return Task(operation).result()


def in_a_new_pool(operation):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(operation).result(WAIT_SECONDS)


def in_an_old_pool(operation):
    return old_pool.submit(operation).result(WAIT_SECONDS)


def in_an_old_thread_pool(operation):
    return old_thread_pool.apply_async(operation).get(WAIT_SECONDS)


def through_to_thread(operation):
    return asyncio.run(asyncio.wait_for(asyncio.to_thread(operation), WAIT_SECONDS))


def in_a_resumed_generator(operation):
    def steps():
        yield
        yield operation()

    next(generator := steps())
    return Task(next, generator).result()


WAYS = [
    on_a_started_thread,
    in_a_new_pool,
    in_an_old_pool,
    in_an_old_thread_pool,
    through_to_thread,
    in_a_resumed_generator,
]


@torch.fx.wrap
def wrapped(x):
    return x * 2


class Model(torch.nn.Module):
    def __init__(self, way, operation):
        super().__init__()
        self.way, self.operation = way, operation
        self.gain, self.layer = torch.nn.Parameter(torch.ones(4)), torch.nn.Tanh()

    def forward(self, x):
        return x + self.way(lambda: self.operation(self, x))


def traced(way, operation):
    return torch.fx.symbolic_trace(Model(way, operation)).code


def exported(way, operation):
    return torch.export.export(Model(way, operation), (X,), strict=False).graph_module.code


def scripting(way, operation):
    return torch.jit.trace(Model(way, operation), X, check_trace=False)(X).tolist()


def compiled_call(way, operation):
    def backend(graph, inputs):
        return lambda *args: way(lambda: graph(*args))

    torch.compiler.reset()
    return torch.compile(operation, backend=backend)(X).tolist()


def cube(x):
    return x**3


# The blocks that call the user's code.
AROUND_CALLS = {
    traced: {
        "parameter": lambda model, x: model.gain.exp(),
        "module": lambda model, x: model.layer(x),
        "module without a proxy": lambda model, x: model.layer(X),
        "math": lambda model, x: math.sqrt(x.shape[0]),
        "wrapped function": lambda model, x: wrapped(x),
    },
    exported: {"pow": lambda model, x: len(repr(math.pow(2, 3))), "max": lambda model, x: max(2, 3)},
    scripting: {"script": lambda model, x: torch.jit.script(cube)(torch.tensor(2.0)).item()},
    compiled_call: {"graph": cube},
}


def new_layer():
    layer = torch.nn.LayerNorm(1)
    with torch.no_grad():
        initialised = torch.nn.init.constant_(torch.zeros(1), 1) is not None
    return layer.weight.device.type, str(layer.weight.dtype), initialised


def with_blocks():
    """Each context manager that is installed, with what shows its state."""
    yield "preserve_node_meta", traceback.preserve_node_meta, traceback.has_preserved_node_meta
    yield (
        "config.patch",
        lambda: torch._dynamo.config.patch(verbose=True),
        lambda: torch._dynamo.config.verbose,
    )
    if hasattr(traceback, "annotate"):
        yield (
            "annotate",
            lambda: traceback.annotate({"key": 1}),
            lambda: traceback.get_current_meta().get("custom"),
        )
    if hasattr(torch._dynamo, "error_on_graph_break"):
        flag = torch._dynamo.utils._get_error_on_graph_break
        yield "error_on_graph_break", lambda: torch._dynamo.error_on_graph_break(True), flag
    for module, name, *arguments in (
        ("accelerate", "init_empty_weights"),
        ("peft.utils.integrations", "init_empty_weights"),
        ("diffusers.models.modeling_utils", "no_init_weights"),
        ("transformers.modeling_utils", "no_init_weights"),
        ("transformers.modeling_utils", "local_torch_dtype", torch.float64),
        ("transformers.initialization", "no_init_weights"),
    ):
        if importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module):
            manager = getattr(importlib.import_module(module), name, None)
            if manager:
                yield f"{module}.{name}", lambda each=(manager, arguments): each[0](*each[1]), new_layer


def ended_by_a_helper(block, look):
    """The generator that has entered the block looks, and ends it, on a thread that it has started meanwhile."""

    def steps():
        with block():
            yield
            inside = look()
        yield inside, look()

    next(generator := steps())
    return Task(next, generator).result(), look()


def ended_by_a_stranger(block, look):
    """That thread is no helper, and doesn't see the block. It still has to end it."""

    def steps():
        with block():
            yield
        yield look()

    entered, generator = threading.Event(), steps()
    stranger = Task(lambda: entered.wait(WAIT_SECONDS) and next(generator))
    next(generator)
    entered.set()
    return stranger.result(), look()


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return f"raised {type(error).__name__}"


def inside_and_after(block, way, look):
    with block():
        inside = way(look)
    return inside, way(look), look()


results = {}
for way in WAYS:
    for block, operations in AROUND_CALLS.items():
        for name, operation in operations.items():
            results[f"{block.__name__}: {name} {way.__name__}"] = attempt(block, way, operation)
    for name, block, look in with_blocks():
        results[f"{name} {way.__name__}"] = attempt(inside_and_after, block, way, look)
for name, block, look in with_blocks():
    for ending in (ended_by_a_helper, ended_by_a_stranger):
        results[f"{name} {ending.__name__}"] = attempt(ending, block, look)
old_thread_pool.terminate()
print(json.dumps(results))
