"""Reading other threads' stacks is safe, also without the GIL."""

import sys
import threading
import time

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
