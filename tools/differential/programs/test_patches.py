"""For each patch, what a program with one thread at work could observe of it. Each test tells what it saw."""

import asyncio
import contextlib
import copy
import gc
import inspect
import io
import math
import pickle
import random
import re
import sys
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from math import sqrt
from unittest import mock

import pytest
import torch
from torch._dynamo import config
from torch.fx import _symbolic_trace as fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _python_dispatch

X = torch.arange(1.0, 5.0)


def observing(program):
    def test(record_property):
        torch._dynamo.reset()
        record_property("observed", re.sub(r"0x[0-9a-f]+|\d{9,}", "", repr(program())))

    return test


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


def files_on_the_stack():
    names = [frame.filename.rpartition("site-packages/")[2] for frame in traceback.extract_stack()]
    return [name for name in names if name.startswith("torch")]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@torch.fx.wrap
def wrapped(x, factor=2):
    """Scales."""
    warnings.warn("from a wrapped function", stacklevel=3)
    return x * factor


@torch.fx.wrap
def quiet(x, factor=2):
    return x * factor


@observing
def test_stack_in_a_backend():
    seen = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: (seen.extend(files_on_the_stack()), graph)[1])(X)
    return seen


@observing
def test_stack_in_a_trace_a_hook_and_an_export():
    seen, x = [], X.clone().requires_grad_()
    look = Calling(lambda x: (seen.extend(files_on_the_stack()), x.sin())[1])
    torch.fx.symbolic_trace(torch.nn.Sequential(look))
    torch.export.export(look, (X,), strict=False)
    x.register_hook(look)
    x.sum().backward()
    return seen


@observing
def test_wrapped_function_inside_a_trace():
    def look(x):
        seen.extend([wrapped.__name__, wrapped.__doc__, wrapped.__module__, str(inspect.signature(wrapped))])
        seen.extend(
            [inspect.isfunction(wrapped), callable(wrapped), wrapped(3), inspect.isbuiltin(math.sqrt)]
        )
        seen.extend(
            [copy.deepcopy(wrapped) is wrapped, outcome(pickle.dumps, wrapped), wrapped in {wrapped: 1}]
        )
        return wrapped(x)

    seen = []
    return torch.fx.symbolic_trace(look).code, seen


@observing
def test_function_stored_during_one_trace_and_used_in_the_next():
    stored = []
    torch.fx.symbolic_trace(lambda x: (stored.extend([quiet, sqrt, math.floor]), x)[1])
    later = torch.fx.symbolic_trace(lambda x: stored[2](stored[1](stored[0](x))))
    return later.code, stored[0](3), torch.compile(lambda x: stored[0](x), backend="eager", fullgraph=True)(X)


@observing
def test_nested_traces():
    inner = []

    def outer(x):
        inner.append(torch.fx.symbolic_trace(lambda y: quiet(sqrt(y)) + math.floor(y)).code)
        return quiet(x) + fx.is_fx_tracing()

    return torch.fx.symbolic_trace(outer).code, inner


@observing
def test_mocks_of_math_and_builtins_inside_captures():
    def use(x):
        with mock.patch("math.pow", lambda a, b: 7), mock.patch("builtins.max", lambda a, b: 9):
            factor = math.pow(2, 3) + max(1, 2)
        return x * factor + math.pow(2, 3) + max(1, 2)

    program = torch.export.export(Calling(use), (X,), strict=False)
    return torch.fx.symbolic_trace(use)(X), program.module()(X), math.pow, max


@observing
def test_guards_have_their_sources():
    def use(x):
        return layer.__call__(x) * quiet(max(x.ndim, 2)) / sqrt(4) + math.floor(1.5)

    layer, found = torch.nn.Tanh(), []
    torch._dynamo.optimize("eager", guard_export_fn=found.extend)(use)(X)
    return sorted(re.sub(r"dict___\d+", "", f"{guard.name} {guard.guard_types}") for guard in found)


@observing
def test_guards_notice_changes():
    def changed(x, factor=2):
        return x + factor

    compiled = torch.compile(lambda x: quiet(x) * sqrt(4) * max(1, 2), backend="eager")
    seen = [compiled(X)]
    for change in ({"quiet": changed}, {"sqrt": math.exp}, {"max": min}):
        with mock.patch.dict(globals(), change):
            seen.append(compiled(X))
    original, quiet.__code__ = quiet.__code__, changed.__code__  # A mock would try to delete it.
    try:
        return [*seen, compiled(X)]
    finally:
        quiet.__code__ = original


PATCHED_CALLS = {
    "tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False),
    "dtype": lambda: torch.set_default_dtype(torch.float32),
    "determinism": lambda: torch.use_deterministic_algorithms(False),
    "precision": lambda: torch.set_float32_matmul_precision("highest"),
    "dispatch mode": _python_dispatch.is_in_torch_dispatch_mode,
    "fx tracing": fx.is_fx_tracing,
    "compiling": torch.compiler.is_compiling,
    "metadata": lambda: len(torch.fx.traceback.get_current_meta()),
    "preserving": torch.fx.traceback.has_preserved_node_meta,
    "rng state": lambda: torch.get_rng_state().ndim,
    "assignment": lambda: setattr(config, "verbose", False),
    "block": lambda: config.patch(verbose=False)(bool)(),
    "script": lambda: torch.jit.script(torch.nn.Tanh()) and 1,
    "onnx": lambda: torch.onnx.is_in_onnx_export(),
    "backward": lambda: X.clone().requires_grad_().sum().backward(),
    "trace": lambda: torch.fx.symbolic_trace(torch.nn.Tanh()) and 1,
}


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("name", PATCHED_CALLS)
def test_compiled_code_calls_what_is_patched(name, fullgraph, record_property):
    def step(x):
        y = x + 1
        return y * (2 if call() else 3)

    torch._dynamo.reset()
    call, compiled = PATCHED_CALLS[name], torch.compile(step, backend="aot_eager", fullgraph=fullgraph)
    record_property("observed", repr([outcome(compiled, X) for _ in range(2)]))


@observing
def test_block_that_compiled_code_enters():
    def step(x):
        with block:
            return x * config.cache_size_limit

    block = config.patch(cache_size_limit=5)
    return torch.compile(step, backend="eager")(X), config.cache_size_limit


def assign(value):
    config.repro_level = value


SETTING_STEPS = {
    "assign": lambda stack, value: assign(value),
    "patch": lambda stack, value: stack.enter_context(config.patch(repro_level=value)),
    "mock": lambda stack, value: stack.enter_context(mock.patch.object(config, "repro_level", value)),
    "load": lambda stack, value: config.load_config({"repro_level": value}),
    "delete": lambda stack, value: (outcome(delattr, config, "repro_level"), assign(value)),
}


@pytest.mark.parametrize("on_worker", [False, True])
@pytest.mark.parametrize("outer", SETTING_STEPS)
def test_settings_in_every_order(outer, on_worker, record_property):
    def look():
        seen.append((config.repro_level, config.get_config_copy()["repro_level"]))

    def run():
        for middle in SETTING_STEPS.values():
            for inner in SETTING_STEPS.values():
                assign(2)
                with contextlib.ExitStack() as first:
                    SETTING_STEPS[outer](first, 3), look()
                    with contextlib.ExitStack() as second:
                        middle(second, 4), look()
                        with contextlib.ExitStack() as third:
                            inner(third, 2), look()
                        look()
                    look()
                look()
        assign(2)

    seen = []
    if on_worker:
        assign(2)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run).result(100)
        look()
    else:
        run()
    record_property("observed", repr(seen))


@observing
def test_assignment_inside_a_block_of_inductors_settings():
    inductor = torch._inductor.config
    with inductor.patch(max_fusion_size=3):
        inductor.max_fusion_size = 4
        inside = inductor.max_fusion_size
    return inside, inductor.max_fusion_size


@observing
def test_settings_that_torch_saves_and_puts_back():
    if not hasattr(config, "_save_user_overrides"):
        pytest.skip("from torch 2.16")
    saved = config._save_user_overrides()
    config.repro_after = "aot"
    config._restore_user_overrides(saved)
    return config.repro_after


@observing
def test_setting_errors_and_saved_forms():
    def enter(block):
        with block:
            return "entered"

    with config.patch(verbose=True):
        inside = pickle.loads(config.save_config())["verbose"], "verbose = True" in config.codegen_config()
    errors = [outcome(enter, config.patch(nonsense=1)), outcome(setattr, config, "nonsense", 1)]
    return inside, errors, config.verbose, "verbose = True" in config.codegen_config()


@observing
def test_deprecated_settings_warn_at_the_callers_line():
    for name, entry in config._config.items():
        if getattr(entry, "deprecated", False):
            entry._deprecation_warned = True
            value = getattr(config, name)
            entry._deprecation_warned = False
            setattr(config, name, value)
            # An unknown setting ends the block before the later ones are looked at.
            for changes in ({name: value}, {"nonsense": 1, name: value}):
                entry._deprecation_warned = False
                with contextlib.suppress(AttributeError), config.patch(changes):
                    pass
    return True


@observing
def test_block_ends_on_another_thread_or_task():
    async def leave():
        return outcome(block.__exit__, None, None, None)

    seen = []
    for end in (
        lambda: asyncio.run(leave()),
        lambda: ThreadPoolExecutor(1).submit(asyncio.run, leave()).result(60),
    ):
        block = config.patch(repro_level=9)
        block.__enter__()
        seen.append((end(), config.repro_level))
        if config.repro_level == 9:
            block.__exit__(None, None, None)
    return seen


@pytest.mark.parametrize("how", ["compile", "train", "export", "strict", "trace", "unpickle"])
def test_model_is_freed(how, record_property):
    def use():
        model = torch.nn.Sequential(Calling(quiet), torch.nn.Linear(4, 4))
        {
            "compile": lambda: torch.compile(model, backend="eager")(X),
            "train": lambda: torch.compile(model, backend="aot_eager")(X).sum().backward(),
            "export": lambda: torch.export.export(model, (X,), strict=False),
            "strict": lambda: torch.export.export(model, (X,), strict=True),
            "trace": lambda: torch.fx.symbolic_trace(model),
            "unpickle": lambda: copy.deepcopy(torch.fx.symbolic_trace(model[1])),
        }[how]()
        return weakref.ref(model)

    reference = use()
    torch._dynamo.reset()
    gc.collect()
    assert reference() is None
    record_property("observed", how)


@observing
def test_what_is_saved_has_no_mention_of_the_package():
    cloudpickle, archive = pytest.importorskip("cloudpickle"), io.BytesIO()
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    torch.export.save(torch.export.export(model, (X,)), archive)
    compiled = [torch.compile(lambda x: x + 1, backend="eager", dynamic=dynamic) for dynamic in (None, False)]
    things = [*compiled, torch.compile(model), config.patch(verbose=True)(lambda: 1), fx, torch.compiler]
    saved = [outcome(cloudpickle.dumps, thing) for thing in things]
    saved += [pickle.dumps(pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))), archive.getvalue()]
    assert not [each for each in saved if isinstance(each, bytes) and b"torchfix_fx" in each]
    return [isinstance(each, bytes) for each in saved]


@observing
def test_signatures_and_sources_of_what_is_patched():
    functions = [
        fx.Tracer.trace,
        fx.Tracer.__init__,
        torch.fx.Graph.python_code,
        torch.jit._script.script,
        torch.jit._serialization.load,
    ]
    functions += [
        torch.set_default_dtype,
        torch.compiler.is_compiling,
        type(config).patch,
        torch.get_rng_state,
    ]
    return [
        (str(inspect.signature(each)), each.__qualname__, len(inspect.getsource(each))) for each in functions
    ]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@observing
def test_script_finds_its_callers_locals():
    def helper(x):
        return x + 2

    @torch.jit.script
    def scripted(x):
        return helper(x) * 3

    return scripted(X)


@observing
def test_seeded_draws_across_compiles_and_exports():
    def noisy_backend(graph, inputs):
        torch.rand(3), random.random()
        return graph

    torch.manual_seed(3), random.seed(3)
    torch.compile(lambda x: x + torch.rand(4) + random.random(), backend=noisy_backend)(X)
    torch.export.export(torch.nn.Dropout(), (X,), strict=True)
    return torch.rand(2), random.random()


@observing
def test_modes_decompositions_and_annotations_on_one_thread():
    class Recording(_python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    seen, x = [], X.clone().requires_grad_()
    with Recording():
        seen.append(_python_dispatch.is_in_torch_dispatch_mode())
        x.sin().sum().backward()
    with torch.fx.traceback.preserve_node_meta():
        torch.fx.traceback.set_stack_trace(["here"])
        graph = make_fx(lambda x: x.sin() + X, {torch.ops.aten.sin.default: torch.cos})(x)
    program = torch.export.export(torch.nn.Linear(4, 4), (X,)).run_decompositions()
    return seen, graph.code, [node.stack_trace for node in graph.graph.nodes], program.graph_module.code


@observing
def test_recompile_limit():
    class Counting:
        def __getitem__(self, key):
            return 2

    calls, interval = [], sys.getswitchinterval()
    backend = lambda graph, inputs: (calls.append(len(inputs)), graph)[1]  # noqa: E731
    compiled = torch.compile(lambda x, table: x * table[0], backend=backend, dynamic=False)
    for size in range(2, 13):
        compiled(torch.ones(size), Counting())
    return calls, sys.getswitchinterval() == interval


@observing
def test_strict_export_of_a_module_with_its_own_call_impl():
    class Shifting(Calling):
        def _call_impl(self, x):
            return self.forward(x) + 100

    return torch.export.export(Shifting(torch.abs), (X,), strict=True).module()(X)


@observing
def test_skip_rules_set_aside_and_put_back():
    rules = torch._dynamo.trace_rules
    seen = [rules.check(torch.nn.Module._wrapped_call_impl)]
    with getattr(rules, "_force_inline", contextlib.nullcontext)():
        seen.append(rules.check(torch.nn.Module._wrapped_call_impl))
    seen.append(rules.check(torch.nn.Module._wrapped_call_impl))
    return seen
