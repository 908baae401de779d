"""Who draws from a block's stream."""

import asyncio
import contextlib
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from torchfix_fx import random_stream
from torchfix_fx.check.harness import Backend, Task, beside
from torchfix_fx.patches.streams import direct_draws


def alone(seed, count=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand((), generator=generator).item() for _ in range(count)]


def draw():
    return torch.rand(()).item()


@pytest.fixture(autouse=True)
def shared_stream():
    torch.manual_seed(0)


def test_blocks_nest_and_each_entry_starts_again():
    with (block := random_stream(1)):
        first = draw()
        with random_stream(2):
            assert [draw()] == alone(2) and torch.initial_seed() == 2
        with pickle.loads(pickle.dumps(block)), block:
            assert [draw()] == alone(1)
        assert [first, draw()] == alone(1, 2)
    assert [draw()] == alone(0)


def test_with_no_seed_each_entry_is_fresh():
    fresh = random_stream()(draw)
    assert len({fresh() for _ in range(3)}) == 3 and [draw()] == alone(0)


def test_it_reaches_no_thread_or_job(on):
    with random_stream(1):
        assert [Task(draw).result(), on(0, draw)] == alone(0, 2) and [draw()] == alone(1)


def test_tasks_keep_theirs_apart_and_take_them_to_a_thread():
    async def request():
        first = draw()
        await asyncio.sleep(0)
        return [first, await asyncio.wait_for(asyncio.to_thread(draw), 30), draw()]

    async def main():
        return await asyncio.gather(*(random_stream(seed)(request)() for seed in (1, 2)), request())

    assert asyncio.run(main()) == [alone(seed, 3) for seed in (1, 2, 0)]


def test_a_decorated_generator_has_it_on_any_thread_and_its_consumer_never(on):
    @random_stream(1)
    def tokens():
        assert (yield draw()) == "sent"
        with random_stream(2):
            yield draw()
            yield draw()
        return draw()

    steps, own = tokens(), alone(1, 2)
    assert [next(steps), draw(), on(0, steps.send, "sent"), on(1, next, steps)] == [
        own[0],
        *alone(0),
        *alone(2, 2),
    ]
    with pytest.raises(StopIteration) as end:
        next(steps)
    assert end.value.value == own[1]


def test_a_decorated_async_generator():
    @random_stream(1)
    async def tokens():
        yield draw()
        yield draw()

    async def main():
        return [(token, draw()) async for token in tokens()]

    assert asyncio.run(main()) == list(zip(alone(1, 2), alone(0, 2), strict=True))


def test_a_block_that_ends_on_another_thread_ends_with_a_warning(on, caplog):
    block = random_stream(1)
    on(0, block.__enter__), on(1, block.__exit__, None, None, None)
    assert [on(0, draw)] == alone(0) and "Decorate the generator" in caplog.messages[0]


def test_one_block_object_on_two_threads():
    def request(pause):
        with block:
            pause()
            return draw()

    block = random_stream(1)
    with beside(request) as finish, block:
        assert [finish(), draw()] == alone(1) * 2


def test_compiled_code_neither_recompiles_nor_moves_the_stream():
    def noisy(x):
        return x + torch.rand(())

    backend = Backend("aot_eager", on_compile=draw)
    for seed in (1, 2):
        with random_stream(seed):
            assert [torch.compile(noisy, backend=backend, fullgraph=True)(torch.zeros(())).item()] == alone(
                seed
            )
    backend.expect(compiles=1, runs=2)


def test_a_block_inside_compiled_code():
    def noisy(x):
        with random_stream(1):
            x = x + torch.rand(())
        return x, torch.rand(())

    for function in (noisy, random_stream(3)(noisy)):
        compiled = torch.compile(function, backend="aot_eager")
        results = [[each.item() for each in compiled(torch.zeros(()))] for _ in range(2)]
        outer = alone(0, 2) if function is noisy else alone(3) * 2
        assert results == [[*alone(1), each] for each in outer]


def test_a_compiled_checkpoint_replays_after_its_block(monkeypatch):
    def step(x):
        return checkpoint(lambda x: torch.rand_like(x) * x.pow(2) / 2, x, use_reentrant=False)

    def set_state_as_another_thread_draws(state):
        set_state(state)
        Task(draw).result()

    x, set_state = torch.ones(64, requires_grad=True), torch.set_rng_state
    with random_stream(1):
        y = torch.compile(step, backend="aot_eager")(x)
    monkeypatch.setattr(torch, "set_rng_state", set_state_as_another_thread_draws)
    y.sum().backward()
    assert torch.allclose(x.grad, y * 2) and [draw()] != alone(0)


class Noise:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + draw() + Task(draw).result()


def test_forked_loader_workers():
    def epoch():
        loader = DataLoader(Noise(), shuffle=True, num_workers=2, multiprocessing_context="fork", timeout=60)
        return [each.item() for each in loader]

    torch.manual_seed(1)
    expected = epoch()
    assert Task(random_stream(1)(epoch)).result() == expected


def test_an_error_comes_out_as_it_is(caplog):
    with pytest.raises(RuntimeError, match="std >= 0"), random_stream(1):
        torch.empty(1).normal_(0, -1)
    assert not caplog.messages and [draw()] == alone(0)


def test_inductors_direct_draws_warn(caplog, monkeypatch):
    from torch._inductor import inductor_prims

    if not hasattr(inductor_prims, "_reserve_rng_state"):
        pytest.skip("no align_random_eager")
    # So it ends in the same way with a GPU and without.
    monkeypatch.setattr(torch.cuda, "default_generators", ())
    with random_stream(1), pytest.raises(IndexError):
        inductor_prims._reserve_rng_state("cuda:0", 4)
    assert "align_random_eager" in caplog.messages[0]


def test_generators_that_yield_inside_their_blocks_warn(caplog):
    def tokens():
        with random_stream(1):
            yield

    list(zip(tokens(), tokens(), strict=True))
    assert "out of turn" in caplog.messages[0]


def test_a_decorated_function_that_returns_a_generator_warns(caplog):
    random_stream(1)(lambda: (draw() for _ in range(2)))()
    assert "right above the generator" in caplog.messages[0]


def test_a_block_with_no_seed_inside_a_checkpoint_warns(caplog):
    x = torch.ones(4, requires_grad=True)
    checkpoint(random_stream()(torch.nn.functional.dropout), x, use_reentrant=False).sum().backward()
    assert "needs a seed inside a checkpoint" in caplog.messages[0]


def test_an_error_reaches_a_decorated_async_generator():
    @contextlib.asynccontextmanager
    @random_stream(1)
    async def forgiving():
        try:
            yield
        except KeyError:
            drawn.append(draw())

    async def main():
        async with forgiving():
            raise KeyError

    drawn = []
    asyncio.run(main())
    assert drawn == alone(1)


def test_a_backward_pass_inside_a_block_replays_a_forward_pass_from_outside():
    x = torch.ones(64, requires_grad=True)
    y = checkpoint(torch.nn.functional.dropout, x, use_reentrant=False)
    with random_stream(1):
        y.sum().backward()
        assert [draw()] == alone(1) and torch.equal(x.grad, y)


def test_a_decorated_async_generator_that_is_open_when_the_loop_ends(caplog):
    @random_stream(1)
    async def tokens():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            drawn.append(draw())

    async def main():
        await anext(kept)

    drawn, kept = [], tokens()
    asyncio.run(main())
    assert drawn == alone(1) and not caplog.messages


def test_a_block_does_not_read_a_generator_that_another_thread_is_using(monkeypatch):
    monkeypatch.setattr(direct_draws, "_state_of", lambda device: read.append(device))
    monkeypatch.setattr(direct_draws, "_devices", lambda: [direct_draws.CPU])
    read = []
    with beside(direct_draws.on_the_cpu), random_stream(1):
        assert [draw()] == alone(1)
    assert not read
