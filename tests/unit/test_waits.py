"""A thread waits for another only while that thread gets on."""

import gc
import sys
import threading
import time
import weakref

import pytest
import torch._dynamo

from torchfix_fx.check.harness import Task, beside, wait
from torchfix_fx.isolation import threads, waits


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(waits, "PATIENCE_SECONDS", 0.7)
    monkeypatch.setattr(waits, "OWN_CODE_SECONDS", 3)


def stand_still(served):
    wait(served)


def work_in_torch(served, seconds=4):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not served.is_set():
        torch.fx.Graph().python_code("self")


def poll(served, seconds=30):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not served.is_set():
        sum(each * each for each in range(1000))


def queued_behind(work):
    """As the holder of a backward compile is."""

    def queue(served):
        def compile_something():
            with compile_lock:
                compiling.set()
                work(served)

        compiler = Task(compile_something)
        wait(compiling)
        with sys.modules["torch._dynamo.convert_frame"].compile_lock:
            compiler.result()

    compile_lock, compiling = threads.compile_lock(), threading.Event()
    return queue


@pytest.mark.parametrize(
    ("work", "cap", "gets_the_lock"),
    [
        (stand_still, 600, False),
        (work_in_torch, 600, True),
        (lambda served: work_in_torch(served, 30), 1, False),
        (lambda served: poll(served, 1.5), 600, True),
        (poll, 600, False),
        (queued_behind(work_in_torch), 600, True),
        (queued_behind(stand_still), 600, False),
    ],
)
def test_wait_for_a_holder(work, cap, gets_the_lock, monkeypatch, caplog):
    def hold():
        threading.current_thread().name = "the holder"
        with waits.turn(lock, "a test"):
            holding.set()
            work(served)

    monkeypatch.setattr(waits, "CAP_SECONDS", cap)
    lock, holding, served = waits.Lock(), threading.Event(), threading.Event()
    holder = Task(hold)
    wait(holding)
    with waits.turn(lock, "a test"):
        assert lock.raw._is_owned() == gets_the_lock
        served.set()
    holder.result()
    assert ["the holder" in message for message in caplog.messages] == [True] * (not gets_the_lock)


def test_an_insistent_wait_names_the_holder_and_goes_on(caplog):
    with beside(lambda pause: pause()):
        idle = next(each.ident for each in threading.enumerate() if each is not threading.current_thread())
        waits.wait(lambda: bool(caplog.messages), lambda: idle, "a test", insist=True)
    assert "still waiting" in caplog.messages[0]


@pytest.mark.parametrize("step", range(1, 25))
def test_an_interrupt_at_any_line_leaves_the_lock_free(step):
    def interrupt(frame, event, _):
        if frame.f_code.co_filename != waits.__file__:
            return None
        if event == "line" and len(lines) < step:
            lines.append(frame.f_lineno)
            if len(lines) == step:
                raise KeyboardInterrupt
        return interrupt

    lock, lines, tracer, was_interrupted = waits.Lock(), [], sys.gettrace(), False
    try:
        sys.settrace(interrupt)
        with waits.turn(lock, "a test"):
            pass
    except KeyboardInterrupt:
        was_interrupted = True
    finally:
        sys.settrace(tracer)
    assert was_interrupted == (len(lines) == step) and not lock.raw._is_owned()


def test_looking_at_a_thread_keeps_none_of_its_tensors_alive():
    def work(pause):
        tensor = torch.ones(1)
        found.extend([weakref.ref(tensor), threading.get_ident()])
        pause()

    found = []
    gc.disable()
    try:
        with beside(work):
            _, stack = waits.worker_for(found[1])
        assert stack and found[0]() is None
    finally:
        gc.enable()
