"""Turning random streams on, and what they leave alone."""

import json

import pytest

# Its mask comes from torch's own generator, past the dispatcher's last key, as that of a C++ extension does.
DIRECT_DRAWS = """
import contextlib, torch
from torch.utils.checkpoint import checkpoint
from torchfix_fx import random_stream
from torchfix_fx.check.harness import Task

def layer(x):
    mask, key = torch.empty_like(x), torch._C.DispatchKey.BackendSelect
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        mask.bernoulli_()
    return torch.nn.functional.dropout(x) * mask

def train(device="cpu"):
    for use_reentrant in (False, True):
        x = torch.ones(256, device=device, requires_grad=True)
        y = checkpoint(layer, x, use_reentrant=use_reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, y)
"""
DRAW_ON_THREADS = """
import json, sys, torch
from torchfix_fx.check.harness import Task
torch.manual_seed({seed})
workers = [Task(lambda: torch.rand(2).tolist()).result() for _ in range(3)]
print(json.dumps([torch.rand(2).tolist(), *workers]))
"""


def test_a_process_that_asks_for_neither_loads_none_of_it(python):
    python("""
        import sys, torch, torchfix_fx
        torch.compile(lambda x: torch.rand_like(x), backend="aot_eager")(torch.ones(1))
        assert not [name for name in sys.modules if name.startswith("torchfix_fx.") and ".streams" in name]
        assert not torch.ops.aten.uniform_.default.has_kernel_for_dispatch_key(torch._C.DispatchKey.BackendSelect)
    """)


def test_first_use_while_other_threads_draw_and_trace(python):
    python("""
        import threading, torch, torchfix_fx
        from torchfix_fx.check.harness import Task, beside, in_parallel
        from torchfix_fx.check.scenarios.activities import symbolic_trace

        def keep_drawing():
            while not done.is_set():
                torch.nn.functional.dropout(torch.rand(64) + torch.randn(64))

        def request(seed):
            with torchfix_fx.random_stream(seed):
                return torch.rand(4).tolist()

        done = threading.Event()
        drawing = [Task(keep_drawing) for _ in range(2)]
        with beside(symbolic_trace):
            found = in_parallel(request, 4)
        done.set()
        for task in drawing:
            task.result()
        assert found == [torch.rand(4, generator=torch.Generator().manual_seed(seed)).tolist() for seed in range(4)]
    """)


def test_threads_that_never_seed_derive_their_streams_from_the_main_seed(python):
    first, again, other = (
        json.loads(python(DRAW_ON_THREADS.format(seed=seed), TORCHFIX_FX_ENABLE="thread-streams").stdout)
        for seed in (1, 1, 2)
    )
    assert first == again and len({tuple(each) for each in first + other}) == 8
    stock = python(
        "import torch; torch.manual_seed(1); print(torch.rand(2).tolist())", TORCHFIX_FX_DISABLE="1"
    )
    assert first[0] == json.loads(stock.stdout)


def test_with_the_package_off_a_lone_block_is_still_right_and_warns(python):
    code = """
        import torch, torchfix_fx
        state = torch.get_rng_state()
        with torchfix_fx.random_stream(1):
            assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(1)))
        assert torch.equal(torch.get_rng_state(), state)
    """
    for off in ("1", "own-streams"):
        assert "all threads share" in python(code, TORCHFIX_FX_DISABLE=off).stderr
    assert not python(code, TORCHFIX_FX_ONLY="none").stderr


def test_watching_raises_no_alarm_about_a_block(python):
    python("""
        import torch, torchfix_fx
        from torchfix_fx.check.harness import beside
        from torchfix_fx.check.scenarios.activities import compile_backend

        def alarms():
            with beside(compile_backend):
                torch.manual_seed(1)
            return torchfix_fx.report()["counts"]["seed-set"]

        torchfix_fx.watch()
        assert torchfix_fx.random_stream()(alarms)() == 0 and alarms() == 1
    """)


@pytest.mark.parametrize(
    ("enable", "call", "warnings"),
    [
        ("random-streams", "train()", 0),
        ("thread-streams", "Task(train).result()", 1),
        ("", "random_stream(1)(train)()", 1),
        ("", "random_stream(1)(layer)(torch.ones(4))", 1),
    ],
)
def test_direct_draws_keep_their_gradients_and_warn(enable, call, warnings, python):
    done = python(DIRECT_DRAWS + call, TORCHFIX_FX_ENABLE=enable)
    assert done.stderr.count("default generator directly") == warnings


def test_users_of_the_shared_stream_are_not_taken_for_direct_draws(python):
    done = python("""
        import sys, threading, torch, torchfix_fx
        from torchfix_fx.check.harness import Task

        def use_the_shared_stream():
            while not done.is_set():
                torch.rand(4000), torch.seed(), torch.set_rng_state(first), torch.manual_seed(1)

        block, done, first = torchfix_fx.random_stream(1)(torch.rand), threading.Event(), torch.get_rng_state()
        block(1), sys.setswitchinterval(1e-5)
        other = Task(use_the_shared_stream)
        assert len({block(1).item() for _ in range(5000)}) == 1
        done.set(), other.result()
    """)
    assert not done.stderr


def test_threads_that_a_compile_starts_change_no_seeds(python):
    code = """
        import os, torch
        from torchfix_fx.check.harness import Backend, Task
        torch.manual_seed(0)
        backend = Backend(on_compile=lambda: os.environ["COLD"] and Task(bool).result())
        torch.compile(torch.sin, backend=backend)(torch.ones(1))
        print(Task(torch.initial_seed).result())
    """
    cold, warm = (
        int(python(code, TORCHFIX_FX_ENABLE="thread-streams", COLD=cold).stdout) for cold in ("1", "")
    )
    assert 0 < cold == warm < 2**32


def test_a_custom_operator_that_draws_directly_in_a_compiled_checkpoint(python):
    done = python(f"""{DIRECT_DRAWS}
library = torch.library.Library("mine", "DEF")
library.define("mask(Tensor x) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
library.impl("mask", lambda x: layer(torch.ones_like(x)), "CPU")
library.impl("mask", torch.empty_like, "Meta")

def masked(x):
    return x * torch.ops.mine.mask(x.detach())

step = torch.compile(lambda x: checkpoint(masked, x, use_reentrant=False), backend="aot_eager", fullgraph=True)
y = random_stream(1)(step)(x := torch.ones(256, requires_grad=True))
y.sum().backward()
assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < 128
""")
    assert done.stderr.count("default generator directly") == 1
