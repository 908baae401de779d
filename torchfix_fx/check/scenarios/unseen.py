"""What a program with one thread at work could notice of the patches, and must not."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import gc
import math
import threading
import types
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from torchfix_fx.check.harness import (
    WAIT_SECONDS,
    Backend,
    Task,
    expect,
    expect_close,
    expect_error,
    idle_thread,
    needs,
    scenario,
    warm_call,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import X

GROUP = "harmless"


@torch.fx.wrap
def up(x: Any) -> Any:
    return x + 1


@torch.fx.wrap
def down(x: Any) -> Any:
    return x - 1


class Calling(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Any) -> Any:
        return self.function(x)


def _asleep_and_awake(check: Callable[[], None]) -> None:
    """Beside an idle thread, and again once a second thread has woken the dormant patches."""
    idle_thread()
    check()
    warm_call()
    Task(warm_call, lambda x: x.cos()).result()
    torch._dynamo.reset()
    check()


@scenario()
def nested_regions_keep_their_functions() -> None:
    needs(hasattr(torch.compiler, "nested_compile_region"), "nested_compile_region")

    class Region(Calling):
        @torch.compiler.nested_compile_region
        def forward(self, x: Any) -> Any:
            return self.function(x) if self.function in (up, down) else x * self.function(2, 3)

    for functions in ((up, down), (max, min), (math.pow, math.hypot)):
        model = torch.nn.Sequential(*map(Region, functions))
        expect_close(torch.compile(model, backend="aot_eager", fullgraph=True)(X), model(X))


@scenario()
def strict_export_keeps_call_impl() -> None:
    class Shifted(Calling):
        def _call_impl(self, *args: Any) -> Any:
            return super()._call_impl(*args) + 100

    def check() -> None:
        expect_close(torch.export.export(Shifted(torch.sin), (X,), strict=True).module()(X), X.sin() + 100)

    _asleep_and_awake(check)


@scenario()
def strict_export_renews_the_recompile_limit() -> None:
    def check() -> None:
        for size in range(2, 12):
            model, x = Calling(torch.sin), torch.ones(size)
            expect_close(torch.compile(model, backend="eager", fullgraph=True, dynamic=False)(x), x.sin())
            torch.export.export(model, (x,), strict=True)

    _asleep_and_awake(check)


@scenario()
def fullgraph_call_runs_its_callbacks_uncompiled() -> None:
    needs(torch.__version__ >= "2.11", "fullgraph call that leaves nested frames alone")

    def log(y: Any) -> None:
        logged.append((y.sum().item(), torch.compiler.is_dynamo_compiling()))

    def step(x: Any) -> Any:
        log(x + 1)
        return x * 2

    def check() -> None:
        expect_close(torch.compile(step, backend="aot_eager", fullgraph=True)(X), X * 2)
        expect(logged.pop() == (14.0, False), "the logging function was compiled")

    logged: list[object] = []
    torch._dynamo.config.reorderable_logging_functions.add(log)
    _asleep_and_awake(check)


@scenario()
def min_inside_cond_under_export() -> None:
    needs(torch.__version__ >= "2.13", "builtins inside an exported cond")
    model = Calling(lambda x: torch.cond(x.sum() > 0, lambda x: x * min(x.shape[0], 2), torch.cos, (x,)))
    expect_close(torch.export.export(model, (X,), strict=False).module()(X), X * 2)


@scenario()
def wrap_of_max_stays_in_its_module() -> None:
    needs(torch.__version__ >= "2.8", "dynamic max in export")
    exec("import torch; torch.fx.wrap('max')", vars(types.ModuleType("library")))
    model, sizes = Calling(lambda x: x * max(x.shape[0], 5)), ({0: torch.export.Dim("size")},)
    program = torch.export.export(model, (X,), dynamic_shapes=sizes, strict=False)
    expect_close(program.module()(torch.ones(7)), torch.full((7,), 7.0))


@scenario()
def autowrapped_function_is_freed() -> None:
    def trace() -> weakref.ref[Any]:
        layer, scope = torch.nn.Linear(4, 4), dict[str, Any]()
        exec("def root(x): return helper(x)", scope)
        scope["helper"] = lambda x: layer(x)
        graph = torch.fx.Tracer(autowrap_functions=(scope["helper"],)).trace(scope["root"])
        expect(scope["helper"] in [node.target for node in graph.nodes], "it was traced through")
        return weakref.ref(layer)

    layer = trace()
    gc.collect()
    expect(layer() is None, "the model that it closes over is still alive")


@scenario()
def deleted_setting_is_gone() -> None:
    needs(torch.__version__ >= "2.6", "deleting a setting")
    config = torch._dynamo.config
    config.suppress_errors = True
    del config.suppress_errors
    with contextlib.suppress(AttributeError):  # Up to torch 2.11.
        expect(not config.get_config_copy()["suppress_errors"], "the deleted value is still saved")
    expect(not hasattr(config, "suppress_errors"), "it is still there")


@scenario()
def tasks_and_new_threads_see_a_block() -> None:
    needs(torch.__version__ < "2.12", "settings that are shared")
    config = torch._dynamo.config

    async def read(after: asyncio.Event) -> int:
        await asyncio.wait_for(after.wait(), WAIT_SECONDS)
        return int(config.cache_size_limit)

    async def main() -> list[int]:
        inside, outside = asyncio.Event(), asyncio.Event()
        older = asyncio.create_task(read(inside))
        with config.patch(cache_size_limit=64), ThreadPoolExecutor(1) as pool:
            newer = asyncio.create_task(read(outside))
            inside.set()
            seen = [await older, pool.submit(lambda: config.cache_size_limit).result(WAIT_SECONDS)]
        config.cache_size_limit = 32
        outside.set()
        return [*seen, await newer]

    expect((seen := asyncio.run(main())) == [64, 64, 32], f"they saw {seen}")


@scenario()
def compile_on_a_worker_undoes_its_own_tf32() -> None:
    needs(hasattr(torch._C, "_get_fp32_precision_getter"), "fp32_precision")
    torch.set_float32_matmul_precision("highest")
    before = torch._C._get_fp32_precision_getter("cuda", "matmul")
    Task(
        activities.compile_backend, partial(torch._C._set_fp32_precision_setter, "cuda", "matmul", "tf32")
    ).result()
    expect(torch._C._get_fp32_precision_getter("cuda", "matmul") == before, "the backend's setting stays")


@scenario()
def failing_backend_runs_once() -> None:
    def fail() -> None:
        torch.set_num_threads(2)
        raise ValueError("no compiler here")

    idle_thread()
    backend = Backend(on_compile=fail)
    with expect_error(Exception):
        torch.compile(lambda x: x + 1, backend=backend)(X)
    backend.expect(compiles=1, runs=0)


@scenario()
def compile_beside_a_thread_whose_target_is_written_in_c() -> None:
    idle = threading.Event()
    threading.Thread(target=contextvars.copy_context().run, args=(idle.wait, 600), daemon=True).start()
    warm_call()
    expect_close(torch.export.export(Calling(torch.sin), (X,), strict=True).module()(X), X.sin())
