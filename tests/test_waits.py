"""A thread waits for another's lock only while that thread gets on."""

import pytest

# The holder of our lock queues for the compile lock, as a backward compile does.
QUEUED_BEHIND_A_COMPILE = """
import threading, time, torch
from torch._dynamo.convert_frame import compile_lock
from torchfix_fx import threads
from torchfix_fx.check.harness import Task, wait

threads.PATIENCE_SECONDS = 1
lock, compiling, holding, served = threading.RLock(), *(threading.Event() for _ in range(3))

class Compiler(torch.nn.Module):
    def forward(self):
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline and not served.is_set():
            torch.fx.Graph().python_code("self") if {busy} else served.wait(30)

def compile_something():
    with compile_lock:
        compiling.set()
        Compiler()()

def hold():
    with lock:
        holding.set()
        with compile_lock:
            pass

compiler = Task(compile_something)
wait(compiling)
holder = Task(hold)
wait(holding)
with threads.turn(lock, "a test"):
    print("waited" if lock._is_owned() else "gave up")
    served.set()
compiler.result(), holder.result()
"""


@pytest.mark.parametrize(("busy", "outcome", "warnings"), [(True, "waited", 0), (False, "gave up", 1)])
def test_wait_for_a_holder_that_is_queued_behind_a_compile(python, busy, outcome, warnings):
    done = python(QUEUED_BEHIND_A_COMPILE.format(busy=busy))
    assert done.stdout.strip() == outcome
    assert done.stderr.count("stopped waiting") == warnings
