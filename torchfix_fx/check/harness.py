"""What scenarios are written with: forced interleavings, and proof that compiled code ran."""

from __future__ import annotations

import importlib.util
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torchfix_fx.isolation import frames, gil

WAIT_SECONDS = 45.0
Pause = Callable[[], object]
Work = Callable[[Pause], object]


@dataclass(frozen=True)
class Scenario:
    name: str
    run: Callable[[], None]
    patch: str | None  # The patch that fixes it. None: it works on stock torch, or is a known limit.
    limit: bool
    fresh: bool  # It needs a new interpreter, not a fork of a warmed one.
    gpu: bool
    group: str = ""
    others: tuple[str, ...] = ()  # The patches that fix it on the releases that `patch` doesn't cover.
    symptom: str = (
        ""  # A pattern for the fault that it has on stock torch. No other fault counts as that one.
    )


SCENARIOS: dict[str, Scenario] = {}


class NotApplicable(Exception):
    pass


def scenario(
    patch: str | None = None,
    *others: str,
    limit: bool = False,
    fresh: bool = False,
    gpu: bool = False,
    symptom: str = "",
) -> Callable[[Callable[[], None]], None]:
    def register(run: Callable[[], None]) -> None:
        name = run.__name__.replace("_", "-")
        SCENARIOS[name] = Scenario(
            name, run, patch, limit, fresh or gpu, gpu, run.__globals__["GROUP"], others, symptom
        )

    return register


def needs(condition: object, what: str) -> None:
    if not condition:
        raise NotApplicable(f"no {what}")


def library(name: str) -> Any:
    """Import an optional library."""
    needs(importlib.util.find_spec(name.partition(".")[0]), name.partition(".")[0])
    return importlib.import_module(name)


def idle_thread() -> None:
    """Start one, as tqdm or Jupyter would."""
    Task(threading.Event().wait, 600).wait_until_inside("wait")


def allow_several_shapes_at_once() -> None:
    """Without the GIL, hits on different entries corrupt Dynamo's cache. This is docs/limits.md's workaround."""
    if not gil.is_on():
        needs(hasattr(torch._C._dynamo.eval_frame, "_set_lru_cache"), "way to keep Dynamo's cache in order")
        torch._C._dynamo.eval_frame._set_lru_cache(False)


def expect(condition: object, otherwise: str) -> None:
    """Like assert, which `python -O` would remove."""
    if not condition:
        raise AssertionError(otherwise)


def expect_close(actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    expect(type(actual) is torch.Tensor, f"got a {type(actual).__name__}, not a tensor")
    close = actual.shape == expected.shape and torch.allclose(actual, expected, tolerance, tolerance)
    expect(close, "wrong values")


@contextmanager
def expect_error(kind: Any, text: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        expect(text in str(error), f"the wrong error: {error}")
    else:
        raise AssertionError(f"no {kind} was raised")


def wait(event: threading.Event) -> None:
    expect(event.wait(WAIT_SECONDS), "hung: a thread never got to the point that another waits for")


class Task:
    """A function running on a thread of its own."""

    def __init__(self, work: Callable[..., Any], *args: object) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self.thread = threading.Thread(target=self._run, args=(work, args), daemon=True)
        self.thread.start()

    def _run(self, work: Callable[..., Any], args: tuple[object, ...]) -> None:
        try:
            self.value = work(*args)
        except BaseException as error:
            self.error = error

    def result(self, seconds: float = WAIT_SECONDS) -> Any:
        self.thread.join(seconds)
        expect(not self.thread.is_alive(), "hung: a thread never finished")
        if self.error is not None:
            raise self.error
        return self.value

    def wait_until_inside(self, *function_names: str) -> None:
        """Return once the thread has ended, or has come to a stop below one of these functions."""
        deadline, last = time.monotonic() + WAIT_SECONDS, None
        while self.thread.is_alive():
            stack = frames.stack_of(self.thread.ident or 0)
            place = stack and (stack[0].f_code, stack[0].f_lasti)
            if place == last and any(frame.f_code.co_name in function_names for frame in stack):
                return
            expect(time.monotonic() < deadline, f"hung: a thread never reached {function_names}")
            last = place
            time.sleep(0.02)


def in_parallel(work: Callable[[int], Any], count: int, seconds: float = WAIT_SECONDS) -> list[Any]:
    """Run work(0) to work(count - 1), starting together."""
    start = threading.Barrier(count, timeout=WAIT_SECONDS)
    tasks = [Task(lambda index: (start.wait(), work(index))[1], index) for index in range(count)]
    return [task.result(seconds) for task in tasks]


@contextmanager
def beside(work: Work) -> Iterator[Callable[[], Any]]:
    """Run the block while `work` stands at its first call of `pause`, on another thread.

    The block gets a function that lets `work` run to its end early.
    """
    paused, resume = threading.Event(), threading.Event()

    def pause() -> None:
        paused.set()
        wait(resume)

    def finish() -> Any:
        resume.set()
        return task.result()

    task, deadline = Task(work, pause), time.monotonic() + WAIT_SECONDS
    while not paused.wait(0.005):
        if not task.thread.is_alive() or time.monotonic() > deadline:
            task.result(0)
            raise AssertionError("the other thread never paused")
    try:
        yield finish
    finally:
        resume.set()
    finish()


class Backend:
    """A compile backend that counts its compiles and the runs of their code."""

    def __init__(self, inner: str = "eager", on_compile: Pause = bool, on_run: Pause = bool) -> None:
        self.inner, self.on_compile, self.on_run = inner, on_compile, on_run
        self.compiles: list[list[Any]] = []  # The example inputs of each.
        self.runs: list[int] = []  # The thread of each.

    def __call__(self, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        self.compiles.append(list(inputs))
        self.on_compile()
        code = torch._dynamo.lookup_backend(self.inner)(graph, inputs)

        def run(*args: Any) -> Any:
            self.runs.append(threading.get_ident())
            self.on_run()
            return code(*args)

        return run

    def expect(self, compiles: int, runs: int) -> None:
        found = f"{len(self.compiles)} compiles and {len(self.runs)} compiled runs"
        expect(
            (len(self.compiles), len(self.runs)) == (compiles, runs), f"{found}, not {compiles} and {runs}"
        )


def checked_call(
    function: Callable[[Any], Any] = lambda x: x.sin() + 1, **options: Any
) -> Callable[[], None]:
    """Compile `function`. The result calls it, and checks the value and that its one compile ran."""
    backend, x, calls = Backend(), torch.arange(4.0), list[None]()
    compiled, expected = torch.compile(function, backend=backend, **options), function(x)

    def call() -> None:
        calls.append(None)
        expect_close(compiled(x), expected)
        backend.expect(compiles=1, runs=len(calls))

    return call


def warm_call(function: Callable[[Any], Any] = lambda x: x.sin() + 1, **options: Any) -> Callable[[], None]:
    call = checked_call(function, **options)
    call()
    return call
