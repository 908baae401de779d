"""Programs that mock, wrap or look inside torch, or that count on what is freed, can't tell that it is edited."""

from __future__ import annotations

import dataclasses
import functools
import gc
import inspect
import math
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from torch.fx import _symbolic_trace as fx

from torchfix_fx.check.harness import (
    WAIT_SECONDS,
    Backend,
    Task,
    beside,
    checked_call,
    expect,
    expect_close,
    library,
    needs,
    scenario,
    warm_call,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import X

GROUP = "harmless"


def _mock_puts_the_flag_back(
    activity: Callable[[Callable[[], None]], None], module: object, flag: str, read: Callable[[], bool]
) -> None:
    def read_around_a_mock() -> None:
        before = read()
        with mock.patch.object(module, flag, False):
            inside = read()
        seen.add((before, inside, read()))

    seen: set[tuple[bool, bool, bool]] = set()  # In torch 2.5 an export runs its model twice.
    activity(read_around_a_mock)
    expect(seen == {(True, False, True)}, f"before, in and after the mock, the flag was {seen}")
    expect(not read(), "the flag stays set")


@scenario()
def mock_puts_back_the_tracing_flag() -> None:
    needs(hasattr(fx, "_is_fx_tracing_flag"), "global tracing flag")
    _mock_puts_the_flag_back(activities.symbolic_trace, fx, "_is_fx_tracing_flag", fx.is_fx_tracing)


@scenario()
def mock_puts_back_the_compiling_flag() -> None:
    compiler = torch.compiler
    needs(hasattr(compiler, "_is_compiling_flag"), "global compiling flag")
    _mock_puts_the_flag_back(activities.export, compiler, "_is_compiling_flag", compiler.is_compiling)


def _copy_from_source_reads_the_flag(
    activity: Callable[[Callable[[], None]], None], read: Callable[[], bool]
) -> None:
    """Libraries change a function of torch by editing its source, and running that in its module."""
    defined: dict[str, Callable[[], bool]] = {}
    exec(inspect.getsource(read), read.__globals__, defined)
    copy = defined[read.__name__]
    before, inside = copy(), set[bool]()
    activity(lambda: inside.add(copy()))
    seen = (before, inside, copy())
    expect(seen == (False, {True}, False), f"before, inside and after, the copy read {seen}")


@scenario()
def copy_of_is_fx_tracing_sees_a_trace() -> None:
    _copy_from_source_reads_the_flag(activities.symbolic_trace, fx.is_fx_tracing)


@scenario()
def copy_of_is_compiling_sees_an_export() -> None:
    _copy_from_source_reads_the_flag(activities.export, torch.compiler.is_compiling)


@scenario()
def nested_trace_with_the_outer_hooks_mocked_away() -> None:
    def trace_without_the_hooks() -> None:
        with (
            mock.patch.object(torch.nn.Module, "__call__", plain_call),
            mock.patch.object(torch.nn.Module, "__getattr__", plain_getattr),
        ):
            activities.symbolic_trace(bool)

    plain_call, plain_getattr = torch.nn.Module.__call__, torch.nn.Module.__getattr__
    activities.symbolic_trace(trace_without_the_hooks)
    expect(torch.nn.Module.__call__ is plain_call, "a hook stays on nn.Module")


@scenario()
def trace_records_math_from_its_dict() -> None:
    def normalise(x: Any) -> Any:
        return x / vars(math)["sqrt"](x.shape[0])

    traced = torch.fx.symbolic_trace(normalise)
    expect_close(traced(X), X / 2)
    expect_close(traced(torch.full((9,), 6.0)), torch.full((9,), 2.0))


@scenario()
def frozen_exception_passes_through_backward() -> None:
    @dataclasses.dataclass(frozen=True)
    class BadGradient(Exception):
        reason: str

    def reject(gradient: Any) -> None:
        raise error

    def step() -> None:
        try:
            x.sin().sum().backward()
        except BadGradient as raised:  # Caught here, since contextlib can't pass it on either.
            caught.append(raised)

    x, error, caught = X.clone().requires_grad_(), BadGradient("too large"), list[object]()
    x.register_hook(reject)
    activities.dispatch_mode(step)
    expect(len(caught) == 1 and caught[0] is error, f"backward raised {caught}")


@scenario()
def compile_with_a_wrapper_on_inductors_pool() -> None:
    from torch._inductor.async_compile import AsyncCompile

    def pool() -> object:
        return cached_pool()

    cached_pool = AsyncCompile.pool
    with mock.patch.object(AsyncCompile, "pool", staticmethod(pool)):
        warm_call()


@scenario()
def config_block_stays_private_under_a_wrapper() -> None:
    needs(torch.__version__ >= "2.12", "settings that are per thread")
    from torch.utils._config_module import ConfigModule

    config, plain_setattr = torch._dynamo.config, ConfigModule.__setattr__

    @functools.wraps(plain_setattr)
    def record_and_set(module: object, name: str, value: object) -> None:
        assigned.append(name)
        plain_setattr(module, name, value)

    def serve() -> None:
        expect(not config.disable, "a worker sees the main thread's block")
        call()

    assigned, call, pool = list[str](), checked_call(), ThreadPoolExecutor(1)
    pool.submit(int).result(WAIT_SECONDS)  # This starts its worker.
    with mock.patch.object(ConfigModule, "__setattr__", record_and_set):
        with config.patch(disable=True):
            expect(config.disable and "disable" in assigned, "the block went past the wrapper")
            pool.submit(serve).result(WAIT_SECONDS)
        pool.submit(serve).result(WAIT_SECONDS)
    expect(not config.disable, "the block's value stays")


@scenario()
def triton_kernel_with_a_pre_hook_tunes_on_a_worker() -> None:
    triton = library("triton")

    def fill(out: Any, BLOCK: int) -> None:
        out.fill_(BLOCK)

    class Kernel:
        """Runs on the CPU, in place of a function that Triton has compiled."""

        fn = staticmethod(fill)

        def run(self, out: Any, BLOCK: int, **options: object) -> None:
            fill(out, BLOCK)

    def prefer_large_blocks(launch: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
        launch()
        return [1 / out[0].item()] * len(quantiles)

    needs("do_bench" in inspect.signature(triton.autotune).parameters, "benchmark of one's own")
    out, configs = torch.zeros(4), [triton.Config({"BLOCK": size}) for size in (8, 64, 16)]
    options = {"restore_value": ["out"], "pre_hook": mock.Mock(), "do_bench": prefer_large_blocks}
    tuner = triton.runtime.Autotuner(Kernel(), ["out", "BLOCK"], configs, [], None, **options)
    needs(hasattr(tuner, "restore_copies"), "restore_value beside a pre_hook")
    Task(tuner.run, out).result()
    expect_close(out, torch.full((4,), 64.0))


@scenario()
def reset_frees_a_backend_and_its_weights() -> None:
    def compile_and_drop() -> list[weakref.ref[Any]]:
        model, backend = activities.Pausing(bool), Backend()  # The backend keeps the weights, as its inputs.
        expect_close(torch.compile(model, backend=backend)(X), model(X))
        backend.expect(compiles=1, runs=1)
        torch.compiler.reset()
        return [weakref.ref(backend), weakref.ref(model.layer.weight)]

    dropped = compile_and_drop()
    compile_and_drop()  # torch itself keeps the latest.
    for _ in range(2):  # Finalizers that run in the first collection let go of more.
        gc.collect()
    alive = [type(each()).__name__ for each in dropped if each() is not None]
    expect(not alive, f"still alive: {alive}")


@scenario()
def math_beside_a_trace_keeps_no_local_alive() -> None:
    batch = torch.ones(4)
    reference = weakref.ref(batch)
    with beside(activities.symbolic_trace):
        expect(math.sqrt(16) == 4, "the wrong root")
    del batch
    gc.collect()
    expect(reference() is None, "a deleted tensor is still alive")


@scenario()
def mock_inside_another_threads_trace_leaves_the_flag_off() -> None:
    needs(hasattr(fx, "_is_fx_tracing_flag"), "global flag for FX tracing")
    with beside(activities.symbolic_trace), mock.patch.object(fx, "_is_fx_tracing_flag", False):
        expect(not fx.is_fx_tracing(), "the mock has no effect")
    expect(not fx.is_fx_tracing(), "the other thread's flag was put back into this one")
