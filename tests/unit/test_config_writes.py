import _thread
import contextlib
import queue
from unittest import mock

import pytest
import torch._dynamo
from hypothesis import given
from hypothesis import strategies as st

from torchfix_fx.check.harness import Task
from torchfix_fx.patches.config import layers
from torchfix_fx.patches.config.writes import Kind, Write, current_write

WRITERS = """
def assign(config): config.value = 1
class Block:
    def __init__(self, config): self.config = config
    def __enter__(self): self.config.value = 1
    def __exit__(self, *error): self.config.value = 0
@contextlib.contextmanager
def generator(config):
    config.value = 1
    yield
    config.value = 0
def use(block):
    with block: pass
"""


@pytest.fixture
def config():
    class Config:
        value, writes = 0, []

        def __setattr__(self, name, value):
            self.writes.append(current_write())
            vars(self)[name] = value

    return Config()


@pytest.fixture
def in_torch():
    scope = {"__name__": "torch.lookalike", "contextlib": contextlib}
    exec(WRITERS, scope)
    return scope


def test_assignments(config, in_torch):
    config.value = 1
    in_torch["assign"](config)
    with mock.patch.object(config, "value", 2):
        pass
    assert [each.kind for each in config.writes] == [Kind.PLAIN, Kind.INTERNAL, Kind.MOCK, Kind.MOCK]


@pytest.mark.parametrize("block", ["Block", "generator"])
def test_blocks(block, config, in_torch):
    with in_torch[block](config):
        pass
    in_torch["use"](in_torch[block](config))
    assert config.writes == [
        Write(Kind.ENTER, True),
        Write(Kind.EXIT),
        Write(Kind.ENTER, False),
        Write(Kind.EXIT),
    ]


def test_a_users_block_reaches_only_the_threads_started_inside_it(on):
    setting = layers.Setting()
    on(0, bool)
    with layers.Layer({setting: "value"}, for_user=True):
        assert (Task(layers.value_of, setting, None).result(), on(0, layers.value_of, setting, None)) == (
            "value",
            None,
        )
    assert Task(layers.value_of, setting, None).result() is None


def test_the_main_threads_block_reaches_a_thread_that_threading_did_not_start():
    setting, seen = layers.Setting(), queue.Queue()
    with layers.Layer({setting: "value"}, for_user=True):
        _thread.start_new_thread(lambda: seen.put(layers.value_of(setting, None)), ())
        assert seen.get(timeout=30) == "value"


@pytest.mark.skipif(torch.__version__ < "2.12", reason="settings are shared")
def test_a_worker_that_puts_determinism_back_still_follows_the_main_thread(on):
    from torch._inductor import config

    on(0, torch.use_deterministic_algorithms, False)
    try:
        torch.use_deterministic_algorithms(True)
        assert on(0, lambda: config.deterministic)
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_assignment_inside_disable_cache_limit_reaches_workers(on):
    config, before = torch._dynamo.config, torch._dynamo.config.repro_level
    limit = on(0, lambda: config.cache_size_limit)  # The worker is now older than the block.
    try:
        with torch._dynamo.utils.disable_cache_limit():
            config.repro_level = 7
            assert on(0, lambda: (config.repro_level, config.cache_size_limit)) == (7, limit)
    finally:
        config.repro_level = before


@given(st.lists(st.tuples(st.integers(0, 2), st.none() | st.integers(10, 12)), max_size=12))
def test_any_order_of_blocks_on_threads(on, steps):
    """A step opens a block with a value, or else ends the thread's innermost."""
    real, blocks = torch._dynamo.config, {0: [], 1: [], 2: []}
    start = real.repro_level
    for thread, value in steps + [(thread, None) for thread in blocks for _ in steps]:
        if value is not None:
            blocks[thread].append((real.patch(repro_level=value), value))
            on(thread, blocks[thread][-1][0].__enter__)
        elif blocks[thread]:
            on(thread, blocks[thread].pop()[0].__exit__, None, None, None)
        for viewer, own in blocks.items():
            assert on(viewer, lambda: real.repro_level) == (own[-1][1] if own else start)
        assert real.repro_level == start
