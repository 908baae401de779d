"""Reading other threads' stacks is safe, also without the GIL."""

import gc
import sys
import threading
import time
import traceback

import pytest

from torchfix_fx.check.harness import Task
from torchfix_fx.isolation import frames, gil


def test_looking_at_a_busy_thread():
    def descend(depth):
        return descend(depth - 1) if depth else sys._getframe(3)

    def keep_busy():
        while not done.is_set():
            descend(8)

    done, depths = threading.Event(), set()
    task = Task(keep_busy)
    task.wait_until_inside("keep_busy")
    deadline = time.monotonic() + (0.1 if gil.is_on() else 3)
    while not depths or time.monotonic() < deadline:
        stack = frames.stack_of(task.thread.ident)
        assert not stack.is_whole or stack[-1].f_code.co_name == "_bootstrap"
        depths.add(len(stack))
    done.set()
    task.result()
    assert min(depths) > 0


def test_a_waiting_thread_shows_its_whole_stack():
    def stand_still():
        done.wait(60)

    done = threading.Event()
    task = Task(stand_still)
    task.wait_until_inside("stand_still")
    stack = frames.stack_of(task.thread.ident)
    done.set()
    assert stack.is_whole and "stand_still" in [frame.f_code.co_name for frame in stack]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="a collection can't start inside f_back")
def test_no_collection_starts_while_another_threads_frames_are_followed():
    """It could let that thread return, and f_back would then read and write a frame that is gone."""

    def wait_deep_down(depth):
        return wait_deep_down(depth - 1) if depth else (is_down.set(), done.wait(60))

    def note(phase, info):
        collected_in.update(frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))

    is_down, done, collected_in, thresholds = threading.Event(), threading.Event(), set(), gc.get_threshold()
    task = Task(wait_deep_down, 100)
    assert is_down.wait(60)
    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        assert len(frames.stack_of(task.thread.ident)) > 100
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
        done.set()
    assert collected_in and collected_in.isdisjoint({"_outwards", "_snapshot"})


def test_a_generator_that_yields_while_it_is_read_leaves_the_stack_incomplete(monkeypatch):
    def generate():
        reading.wait(60)
        yield

    def work():
        for _ in generate():
            yielded.set()
            done.wait(60)

    def snapshot(frame):
        reading.set()
        assert yielded.wait(60)
        return real_snapshot(frame)

    reading, yielded, done = (threading.Event() for _ in range(3))
    task, real_snapshot = Task(work), frames._snapshot
    task.wait_until_inside("generate")
    monkeypatch.setattr(frames, "_snapshot", snapshot)
    stack = frames.stack_of(task.thread.ident)
    done.set()
    assert "work" not in [frame.f_code.co_name for frame in stack] and not stack.is_whole
