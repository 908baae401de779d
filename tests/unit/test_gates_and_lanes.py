"""The parts of the CUDA patches that need no GPU."""

import gc
from types import SimpleNamespace

import pytest

from torchfix_fx.check.harness import Task, beside
from torchfix_fx.isolation import waits
from torchfix_fx.patches.cuda.gates import Gate
from torchfix_fx.patches.cuda.lanes import Lanes


def inside(block, action):
    with block():
        return action()


@pytest.mark.parametrize(
    ("first", "second"), [("closed", "passing"), ("passing", "closed"), ("closed", "closed")]
)
def test_one_waits_for_the_other(first, second):
    gate, done = Gate(), []
    with beside(lambda pause: inside(getattr(gate, first), pause)):
        waiter = Task(inside, getattr(gate, second), lambda: done.append(True))
        waiter.wait_until_inside("wait")
        assert not done
    waiter.result()
    assert done and gate.capturer is None


def test_passes_overlap_and_a_capturer_passes_its_own_gate(monkeypatch, caplog):
    monkeypatch.setattr(waits, "PATIENCE_SECONDS", 0.2)
    gate = Gate()
    with beside(lambda pause: inside(gate.passing, pause)):
        inside(gate.passing, bool)
    with gate.closed():
        inside(gate.passing, bool)
        inside(gate.closed, bool)
        assert gate.capturer is not None
    assert not caplog.messages


def test_a_stuck_capture_is_named(monkeypatch, caplog):
    monkeypatch.setattr(waits, "PATIENCE_SECONDS", 0.2)
    gate = Gate()
    with beside(lambda pause: inside(gate.closed, pause)):
        inside(gate.passing, bool)
    (message,) = caplog.messages
    assert "stopped waiting" in message and "capturing a CUDA graph" in message


@pytest.fixture
def lanes():
    lanes = Lanes()
    yield lanes
    if lanes._janitor:
        lanes._stop_janitor(lanes._janitor)


def lane_of_a_finished_thread(lanes):
    lane = Task(lanes.current).result()
    gc.collect()
    return lane


def test_living_threads_have_lanes_of_their_own(lanes, on):
    mine, other = lanes.current(), on(0, lanes.current)
    assert mine is lanes.current() and mine is not other
    assert not lanes.needs_own_backward() and on(0, lanes.needs_own_backward)


def test_a_lane_passes_on_once_its_outputs_are_dead(lanes):
    first, is_dead, freed = lane_of_a_finished_thread(lanes), [False], []
    assert lane_of_a_finished_thread(lanes) is first
    node = SimpleNamespace(all_outputs_are_dead=lambda: is_dead[0])
    manager = SimpleNamespace(current_node=node, device_index=0, shutdown=lambda: freed.append(True))
    first.tree_manager_containers[0] = SimpleNamespace(tree_manager=manager)
    assert lane_of_a_finished_thread(lanes) is not first
    lanes.free_idle()
    assert lanes.all == [first] and not freed
    is_dead[0] = True
    lanes.free_idle()
    assert not lanes.all and freed
