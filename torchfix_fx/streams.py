"""`random_stream`: a block of work with random generators of its own."""

from __future__ import annotations

import functools
import inspect
import secrets
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar

import torch

from torchfix_fx.editing import AroundHook, context
from torchfix_fx.engine import lifecycle
from torchfix_fx.log import warn_once
from torchfix_fx.patches.streams import direct_draws, stream

F = TypeVar("F", bound=Callable[..., Any])
Block = AbstractContextManager[Any]
_entered: ContextVar[tuple[Block, ...]] = ContextVar("torchfix_fx random_stream blocks", default=())


class random_stream:
    """A context manager and a decorator. Inside, torch gives the numbers that a lone program gets after
    `torch.manual_seed(seed)`, whatever other threads do. Each entry starts again; with no seed, from a fresh one.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed = None if seed is None else int(seed)
        self._open: list[Block] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return random_stream, (self._seed,)

    def _new_block(self) -> Block:
        seed = secrets.randbits(63) if self._seed is None else self._seed
        if self._seed is None and torch._C._current_graph_task_id() != -1:
            warn_once(
                "random_stream() needs a seed inside a checkpoint, whose replay now draws other numbers."
            )
        if lifecycle.turn_on("own-streams"):
            return _on_its_own_stream(seed)
        warn_once(
            "random_stream() is seeding the stream that all threads share, because own-streams is not applied."
        )
        return _on_the_shared_stream(seed)

    def __enter__(self) -> None:
        block = self._new_block()
        block.__enter__()
        self._open.append(block)
        _entered.set((*_entered.get(), block))

    def __exit__(self, *error: Any) -> None:
        own = [each for each in _entered.get() if each in self._open]
        if not own or own[-1] is not _entered.get()[-1]:
            warn_once(
                "a random_stream() block ended out of turn or on another thread or task, so some of its draws came "
                "from another stream. Decorate the generator with random_stream() instead."
            )
        block = (own or self._open)[-1]
        self._open.remove(block)
        _entered.set(tuple(each for each in _entered.get() if each is not block))
        block.__exit__(None, None, None)

    def __call__(self, function: F) -> F:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._new_block():
                result = function(*args, **kwargs)
            if isinstance(result, (GeneratorType, AsyncGeneratorType, CoroutineType)):
                warn_once(
                    f"the block of random_stream() has ended before {result.__qualname__} runs. "
                    "Put that decorator right above the generator or coroutine."
                )
            return result

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self._new_block():
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            with _Steps(self._new_block()) as steps:
                return (yield from _Resumed(function(*args, **kwargs), steps))

        async def async_generator(*args: Any, **kwargs: Any) -> Any:
            with _Steps(self._new_block()) as steps:
                inner = function(*args, **kwargs)
                step = _first_step(inner)
                while True:
                    try:
                        with steps.next():
                            value = await step
                    except StopAsyncIteration:
                        return
                    try:
                        step = inner.asend((yield value))
                    except BaseException as error:  # GeneratorExit too, which closes it.
                        step = inner.athrow(error)

        kinds = (
            (inspect.iscoroutinefunction, coroutine),
            (inspect.isgeneratorfunction, generator),
            (inspect.isasyncgenfunction, async_generator),
        )
        wrapper: Any = next((each for is_of_kind, each in kinds if is_of_kind(function)), call)
        return functools.update_wrapper(wrapper, function)  # type: ignore[return-value]


def _first_step(generator: Any) -> Any:
    """The loop mustn't hear of this generator. At its shutdown it would close it while the wrapper does too."""
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(None, None)
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


@context
def _on_its_own_stream(seed: int) -> AroundHook:
    mark = direct_draws.Mark()
    with stream.Use(stream.seeded(seed)):
        yield
    mark.look_for_direct_draws()


@context
def _on_the_shared_stream(seed: int) -> AroundHook:
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


class _Steps:
    """A block around a generator. Each step is inside it, on whichever thread, and the consumer never is."""

    def __init__(self, block: Block) -> None:
        self.block, self.use = block, stream.innermost.get()

    def __enter__(self) -> _Steps:
        with self.next():
            self.block.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        with self.next():
            self.block.__exit__(None, None, None)

    @context
    def next(self) -> AroundHook:
        consumers = stream.innermost.get()
        try:
            stream.innermost.set(self.use)
            yield
        finally:
            self.use = stream.innermost.get()
            stream.innermost.set(consumers)


class _Resumed(Generator[Any, Any, Any]):
    def __init__(self, generator: Generator[Any, Any, Any], steps: _Steps) -> None:
        self.generator, self.steps = generator, steps

    def send(self, value: object) -> Any:
        with self.steps.next():
            return self.generator.send(value)

    def throw(self, *error: Any) -> Any:
        with self.steps.next():
            return self.generator.throw(*error)
