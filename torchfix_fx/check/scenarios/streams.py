"""A random stream for each block or thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchfix_fx
from torchfix_fx.check import draws
from torchfix_fx.check.harness import (
    WAIT_SECONDS,
    Backend,
    Pause,
    Task,
    Work,
    beside,
    expect,
    in_parallel,
    scenario,
)

GROUP = "streams"
OTHER_NUMBERS, OTHER_MASK = "other numbers than alone", "the gradient is that of another mask"


def _neighbour() -> Callable[[], None]:
    """The result has a thread that is outside any block seed and draw."""

    def disturb() -> None:
        torch.manual_seed(99)
        for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
            functional.dropout(torch.rand(8, device=device))

    return lambda: Task(disturb).result()


def _expect_as_alone(ways: draws.Draws, block: Callable[[int], AbstractContextManager[Any]]) -> None:
    def in_a_block(seed: int) -> dict[str, Any]:
        with block(seed):
            return draws.run(ways, _neighbour())

    alone = []
    for seed in range(3):
        torch.manual_seed(seed)
        alone.append(draws.run(ways))
    for expected, found in zip(alone, in_parallel(in_a_block, 3, seconds=200), strict=True):
        differing = [name for name in ways if found[name] != expected[name]]
        expect(not differing, f"{OTHER_NUMBERS}: {differing}")


@contextmanager
def _seeding(seed: int) -> Any:
    torch.manual_seed(seed)
    yield


def _compiled(backend: Any, device: str = "cpu", **options: Any) -> Callable[[], Any]:
    def noisy(x: Any) -> Any:
        return functional.dropout(x) + torch.rand_like(x)

    compiled = torch.compile(noisy, backend=backend, fullgraph=True, **options)
    return lambda: compiled(torch.ones(64, device=device)).clone()


@scenario("own-streams", symptom=OTHER_NUMBERS)
def blocks_draw_as_lone_programs() -> None:
    backend = Backend("aot_eager")
    _expect_as_alone({**draws.on("cpu"), "compiled": _compiled(backend)}, torchfix_fx.random_stream)
    backend.expect(compiles=1, runs=6)


@scenario("thread-streams", symptom=OTHER_NUMBERS)
def threads_draw_as_lone_programs() -> None:
    _expect_as_alone({**draws.on("cpu"), "compiled": _compiled("aot_eager")}, _seeding)


@scenario("own-streams", symptom=OTHER_NUMBERS)
def inductor_draws_from_the_block() -> None:
    _expect_as_alone({"compiled": _compiled("inductor")}, torchfix_fx.random_stream)


@scenario("own-streams", gpu=True, symptom=OTHER_NUMBERS)
def blocks_draw_as_lone_programs_on_a_gpu() -> None:
    _expect_as_alone(
        {**draws.on("cuda"), "compiled": _compiled("inductor", "cuda")}, torchfix_fx.random_stream
    )


@scenario("own-streams", gpu=True, symptom=OTHER_NUMBERS)
def cuda_graph_replays_from_the_block() -> None:
    def replay() -> Any:
        graph.replay()
        return out

    ones, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
    with torchfix_fx.random_stream(1), torch.cuda.graph(graph):
        out = functional.dropout(ones) + torch.rand_like(ones)
    ways = {"first": replay, "eager": lambda: torch.rand(4, device="cuda"), "second": replay}
    torch.manual_seed(2)
    alone = draws.run(ways)
    with torchfix_fx.random_stream(2):
        expect(draws.run(ways, _neighbour()) == alone, OTHER_NUMBERS)


def _expect_seeded_draws_beside(work: Work, otherwise: str) -> None:
    torch.manual_seed(0)
    expected = torch.rand(8)
    torch.manual_seed(0)
    with beside(work):
        first = torch.rand(4)
    expect(torch.equal(torch.cat([first, torch.rand(4)]), expected), otherwise)


@scenario("own-streams", symptom="the shared stream has moved")
def block_leaves_the_shared_stream_alone() -> None:
    def request(pause: Pause) -> None:
        with torchfix_fx.random_stream(1):
            torch.rand(4)
            pause()

    _expect_seeded_draws_beside(request, "the shared stream has moved")


def _checkpointed_layer(pause: Pause, x: Any) -> Any:
    pause()
    return functional.dropout(x.clone()) * x.sign()


@scenario("streams-in-checkpoints", symptom=OTHER_MASK)
def backward_after_its_block_replays_its_mask() -> None:
    def train(pause: Pause) -> None:
        x, pauses = torch.ones(256, requires_grad=True), iter([bool, pause])
        with torchfix_fx.random_stream(1):
            y = checkpoint(lambda x: _checkpointed_layer(next(pauses), x), x, use_reentrant=False)
        y.sum().backward()
        expect(torch.equal(x.grad, y.detach()), OTHER_MASK)

    with beside(train):
        torch.rand(8)


@scenario("thread-streams", symptom=OTHER_MASK)
def checkpointed_dropout_on_a_thread_of_its_own() -> None:
    def train(pause: Pause) -> None:
        x = torch.ones(256, requires_grad=True)
        y = checkpoint(partial(_checkpointed_layer, pause), x, use_reentrant=False)
        y.sum().backward()
        expect(torch.equal(x.grad, y.detach()), OTHER_MASK)

    with beside(train):
        torch.rand(8)


@scenario("random-streams", symptom="the compile moved the seeded stream")
def compile_that_draws_beside_a_thread_that_draws() -> None:
    def compile_and_tune(pause: Pause) -> None:
        backend = Backend(on_compile=lambda: (torch.rand(5), pause()))
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        backend.expect(compiles=1, runs=1)

    _expect_seeded_draws_beside(compile_and_tune, "the compile moved the seeded stream")


@scenario("thread-streams", gpu=True, symptom=f"{OTHER_NUMBERS}|FX to symbolically trace")
def trainers_end_with_the_losses_of_lone_runs() -> None:
    from torch.nn.attention.flex_attention import flex_attention

    def train(seed: int, between_steps: Pause = bool) -> list[float]:
        torch.manual_seed(seed)
        project, head = (torch.nn.Linear(64, 64, device="cuda") for _ in range(2))
        optimizer, losses = torch.optim.SGD([*project.parameters(), *head.parameters()], lr=0.5), []

        def block(x: Any) -> Any:
            query = functional.dropout(project(x), 0.2)
            return functional.dropout(head(attention(query, query, query)), 0.2)

        for _ in range(20):
            x = torch.randn(1, 2, 128, 64, device="cuda")
            loss = (checkpoint(block, x, use_reentrant=False) - x).square().mean()
            between_steps()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    attention = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    alone, in_step = [train(seed) for seed in range(3)], threading.Barrier(3, timeout=WAIT_SECONDS)
    expect(in_parallel(lambda seed: train(seed, in_step.wait), 3) == alone, OTHER_NUMBERS)
