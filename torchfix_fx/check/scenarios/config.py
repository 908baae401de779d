"""Settings mean the same on every torch."""

from __future__ import annotations

import operator
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torchfix_fx.check.harness import (
    WAIT_SECONDS,
    Backend,
    Pause,
    Task,
    beside,
    expect,
    expect_close,
    needs,
    scenario,
    warm_call,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import X
from torchfix_fx.check.symptoms import COUNTS

GROUP = "config"


def _limit() -> int:
    return int(torch._dynamo.config.cache_size_limit)


@scenario("config-patch", symptom=COUNTS)
def patch_block_stays_on_its_thread() -> None:
    def disable_dynamo(pause: Pause) -> None:
        with torch._dynamo.config.patch(disable=True):
            pause()
            expect(torch._dynamo.config.disable, "the block lost its own setting")

    with beside(disable_dynamo):
        warm_call()


@scenario("config-patch", symptom="prior should be empty|in __enter__")
def patch_decorator_on_two_threads() -> None:
    @torch._dynamo.config.patch(cache_size_limit=3)
    def decorated(pause: Pause) -> None:
        pause()
        expect(_limit() == 3, "the decorator lost its setting")

    before = _limit()
    with beside(decorated) as finish:
        decorated(finish)
    expect(_limit() == before, "the setting stays")


@scenario("config-patch", symptom="compiled with dynamic shapes")
def dynamic_stays_on_its_thread() -> None:
    backend = Backend()
    with beside(lambda pause: activities.compiled_call(pause, dynamic=True)):
        expect_close(torch.compile(lambda x: x.sin(), backend=backend)(X), X.sin())
    expect(
        not any(isinstance(each, torch.SymInt) for each in backend.compiles[0]),
        "compiled with dynamic shapes",
    )


@scenario("config-patch", symptom="cond's settings stay")
def crossed_conds_restore_settings() -> None:
    pauses: list[Pause] = []

    @torch.library.custom_op("torchfix_fx::pause", mutates_args=(), schema="(Tensor x) -> Tensor")
    def pause_op(x: Any) -> Any:
        pauses.pop()()
        return x.clone()

    def cond(pause: Pause) -> None:
        pauses.append(pause)
        expect_close(torch.cond(X.sum() > 0, lambda x: pause_op(x).sin(), lambda x: x.cos(), (X,)), X.sin())

    pause_op.register_fake(torch.empty_like)
    before = (_limit(), torch._dynamo.config.capture_scalar_outputs)
    with beside(cond) as finish:
        cond(finish)
    expect((_limit(), torch._dynamo.config.capture_scalar_outputs) == before, "cond's settings stay")


@scenario("config-from-main", symptom=COUNTS)
def main_thread_setting_reaches_workers() -> None:
    backend = Backend()
    compiled = torch.compile(lambda x: x / x.norm(), backend=backend, dynamic=False)
    with ThreadPoolExecutor(1) as pool:
        # A worker that has already been through torch's own save-and-restore blocks.
        pool.submit(torch.cond, X.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (X,)).result(WAIT_SECONDS)
        torch._dynamo.config.cache_size_limit = 64
        for size in range(2, 14):
            expect_close(
                pool.submit(compiled, torch.ones(size)).result(WAIT_SECONDS), torch.ones(size) / size**0.5
            )
    backend.expect(compiles=12, runs=12)


@scenario("config-from-main", symptom="what the setting implies")
def setting_that_implies_others_reaches_workers() -> None:
    from torch._inductor import config

    def strict_parts() -> list[object]:
        return [operator.attrgetter(name)(config) for name in implied]

    needs(getattr(config, "_implication_sources", None), "settings that imply others")
    implied, before = list(config._config["numerics"].implies["strict"]), config.max_fusion_size
    with config.patch(max_fusion_size=3):
        config.max_fusion_size = 4
    expect(
        config.max_fusion_size == Task(lambda: config.max_fusion_size).result() == before, "a block leaked"
    )
    config.numerics = "strict"
    expect(Task(strict_parts).result() == strict_parts(), "a worker doesn't see what the setting implies")


@scenario("config-from-main", "config-patch", symptom="don't see the main thread's")
def own_setting_wins() -> None:
    def assign(pause: Pause) -> None:
        torch._dynamo.config.cache_size_limit = 32
        pause()
        expect(_limit() == 32, f"the worker's own 32 became {_limit()}")

    torch._dynamo.config.cache_size_limit = 64
    with beside(assign):
        expect(_limit() == Task(_limit).result() == 64, "other threads don't see the main thread's 64")
        torch._dynamo.config.cache_size_limit = 128
        with ThreadPoolExecutor(1) as older:
            older.submit(_limit).result(WAIT_SECONDS)
            with torch._dynamo.config.patch(cache_size_limit=2):
                expect(older.submit(_limit).result(WAIT_SECONDS) == 128, "a block reached an older thread")
                inherits = torch.__version__ < "2.12" or getattr(sys.flags, "thread_inherit_context", False)
                expect(Task(_limit).result() == (2 if inherits else 128), "a new thread differs from stock's")


@scenario("config-from-main", "config-patch", symptom="key is (wrong|stale)")
def cache_keys_follow_the_settings_in_force() -> None:
    from torch._inductor import config

    def key() -> tuple[bytes, bool]:
        return config.get_hash(), config.save_config_portable()["max_autotune"]

    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(key).result(WAIT_SECONDS)
        with config.patch(max_autotune=True):
            inside = key()
            expect(inside != before == pool.submit(key).result(WAIT_SECONDS), "a block's key is wrong")
        config.max_autotune = True
        expect(pool.submit(key).result(WAIT_SECONDS) == key() == inside, "the worker's key is stale")


@scenario("config-from-main", "config-patch", fresh=True, symptom="didn't run the pass")
def inductor_on_a_worker_uses_main_thread_settings() -> None:
    from torch._inductor import config

    def note_graph(graph: Any) -> None:
        graphs.append(graph)

    graphs: list[Any] = []
    config.post_grad_custom_post_pass = note_graph
    with ThreadPoolExecutor(1) as pool:
        pool.submit(bool).result(WAIT_SECONDS)  # Its thread is now older than the block.
        with config.patch(post_grad_custom_post_pass=None):
            expect_close(pool.submit(torch.compile(lambda x: x.sin() + 2), X).result(300), X.sin() + 2)
    expect(len(graphs) == 1, "the worker's compile didn't run the pass that the main thread had set")


@scenario("config-in-pools")
def inductor_pools_see_the_compile_options() -> None:
    from torch._inductor import async_compile, compile_fx, config  # noqa: F401

    needs(torch.__version__ < "2.12", "shared settings for the pools to have seen")
    config.compile_threads = 2
    async_compile.AsyncCompile.pool().submit(bool).result(WAIT_SECONDS)  # Older than the block.
    with config.patch(max_autotune=True):
        seen = async_compile.AsyncCompile.pool().submit(lambda: config.max_autotune).result(WAIT_SECONDS)
    expect(seen, "Inductor's pool missed the compile's options")


@scenario("config-in-pools", symptom="another compile's options")
def inductor_pools_keep_to_their_compile() -> None:
    from torch._inductor import async_compile, compile_fx, config  # noqa: F401

    def autotune(pause: Pause) -> None:
        with config.patch(max_autotune=True):
            pause()

    config.compile_threads = 2
    with beside(autotune):
        seen = async_compile.AsyncCompile.pool().submit(lambda: config.max_autotune).result(WAIT_SECONDS)
    expect(not seen, "Inductor's pool built a kernel with another compile's options")
