"""A random stream that is saved before the process's first compile replays afterwards."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

import torch

from torchfix_fx.check.harness import Backend, Task, expect_close, scenario, wait
from torchfix_fx.check.scenarios.activities import X

GROUP = "harmless"


def _first_call_replays(rewind: Callable[[], object]) -> None:
    """The backend draws, as one that tunes does. Another thread runs meanwhile, and draws nothing."""

    def tick() -> None:
        while not done.wait(0.001):
            ticked.set()

    def tune() -> None:
        torch.rand(3)
        ticked.clear()
        wait(ticked)

    done, ticked, backend = threading.Event(), threading.Event(), Backend(on_compile=tune)
    ticker, noisy = Task(tick), torch.compile(lambda x: x + torch.rand(4), backend=backend)
    first = noisy(X)
    rewind()
    expect_close(noisy(X), first)
    backend.expect(compiles=1, runs=2)
    done.set()
    ticker.result()


@scenario(fresh=True)
def state_saved_before_the_first_compile_replays() -> None:
    _first_call_replays(partial(torch.set_rng_state, torch.get_rng_state()))


@scenario(fresh=True)
def initial_seed_replays_the_first_compile() -> None:
    rewind = partial(torch.manual_seed, torch.initial_seed())
    rewind()
    _first_call_replays(rewind)
