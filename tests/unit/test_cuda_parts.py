"""The parts of the CUDA patches that need no GPU."""

import gc
from types import SimpleNamespace

import pytest

from torchfix_fx.check.harness import Task, beside
from torchfix_fx.isolation import progress
from torchfix_fx.patches.cuda.capture_locks import CaptureLock
from torchfix_fx.patches.cuda.thread_graphs import AllGraphs


def inside(block, action):
    with block():
        return action()


@pytest.mark.parametrize(
    ("first", "second"), [("exclusive", "shared"), ("shared", "exclusive"), ("exclusive", "exclusive")]
)
def test_one_waits_for_the_other(first, second):
    lock, done = CaptureLock(), []
    with beside(lambda pause: inside(getattr(lock, first), pause)):
        waiter = Task(inside, getattr(lock, second), lambda: done.append(lock.is_capturing_here()))
        waiter.wait_until_inside("wait")
        assert not done
    waiter.result()
    assert done == [second == "exclusive"]


def test_device_wide_calls_overlap_and_a_capturer_may_make_them(monkeypatch, caplog):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.2)
    lock = CaptureLock()
    with beside(lambda pause: inside(lock.shared, pause)):
        inside(lock.shared, bool)
    with lock.exclusive():
        inside(lock.shared, bool)
        inside(lock.exclusive, bool)
        assert lock.is_capturing_here()
    assert not caplog.messages


def test_a_stuck_capture_is_named(monkeypatch, caplog):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.2)
    lock = CaptureLock()
    with beside(lambda pause: inside(lock.exclusive, pause)):
        inside(lock.shared, bool)
    (message,) = caplog.messages
    assert "stopped waiting" in message and "capturing a CUDA graph" in message


@pytest.fixture
def all_graphs():
    all_graphs = AllGraphs()
    yield all_graphs
    if all_graphs._cleaner:
        all_graphs._stop_cleaner(all_graphs._cleaner)


def graphs_of_a_finished_thread(all_graphs):
    graphs = Task(all_graphs.current).result()
    gc.collect()
    return graphs


def test_living_threads_have_graphs_of_their_own(all_graphs, on):
    mine, other = all_graphs.current(), on(0, all_graphs.current)
    assert mine is all_graphs.current() and mine is not other
    assert not all_graphs.needs_own_backward() and on(0, all_graphs.needs_own_backward)


def test_graphs_pass_on_once_their_outputs_are_dead(all_graphs):
    first, is_dead, freed = graphs_of_a_finished_thread(all_graphs), [False], []
    assert graphs_of_a_finished_thread(all_graphs) is first
    node = SimpleNamespace(all_outputs_are_dead=lambda: is_dead[0])
    manager = SimpleNamespace(current_node=node, device_index=0, shutdown=lambda: freed.append(True))
    first.tree_manager_containers[0] = SimpleNamespace(tree_manager=manager)
    assert graphs_of_a_finished_thread(all_graphs) is not first
    all_graphs.free_idle()
    assert all_graphs.all == [first] and not freed
    is_dead[0] = True
    all_graphs.free_idle()
    assert not all_graphs.all and freed
