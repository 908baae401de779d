"""A signal handler's exception reaches the program, also where the package would try again after an error."""

import pytest

TIME_LIMIT = """
import signal, sys, threading, time, torch
from torchfix_fx.check.harness import Task

class Preempted(Exception):
    pass

def handler(number, frame):
    raise Preempted("time is up")

signal.signal(signal.SIGUSR2, handler)
"""
INTERRUPT_THE_POOLS_PATCH = """
from torchfix_fx.patches.threads import helpers_in_thread_pool as patch
assert "multiprocessing.pool" not in sys.modules
apply = patch.apply

def interrupted_once(edits):
    patch.apply = apply
    signal.raise_signal(signal.SIGUSR2)

patch.apply = interrupted_once
"""


@pytest.mark.parametrize(
    "disturbance",
    [
        "lambda: (torch.set_default_dtype(torch.float64), torch.set_default_dtype(torch.float32))",
        "lambda: scales.append(3.0)",
    ],
)
def test_during_a_compile_that_another_thread_has_disturbed(disturbance, python):
    program = f"""
from torch._dynamo.comptime import comptime
scales, attempts = [2.0], []
Task(threading.Event().wait, 100).wait_until_inside("wait")

def interrupt(context):
    attempts.append(None)
    if len(attempts) == 1:
        Task({disturbance}).result()
        signal.raise_signal(signal.SIGUSR2)

@torch.compile(backend="eager")
def scale(x):
    x = x * scales[0]
    comptime(interrupt)
    return x

scale(torch.ones(1))
"""
    assert "time is up" in python(TIME_LIMIT + program, status=1).stderr


def test_while_a_compile_waits_for_another_threads_import(python, script):
    plugin = """
    import signal, sys, threading, time
    from torchfix_fx.patches.process import import_order
    main, deadline = threading.main_thread().ident, time.monotonic() + 100
    sys.modules["__main__"].importing.set()
    while not import_order.waits_for(main, threading.get_ident()) and time.monotonic() < deadline:
        time.sleep(0.01)
    signal.pthread_kill(main, signal.SIGUSR2)
    SCALE = 2
    """
    script(plugin, "plugin.py")
    program = """
@torch.compile(backend="eager")
def scale(x):
    import plugin
    return x * plugin.SCALE

importing = threading.Event()
Task(__import__, "plugin")
assert importing.wait(100)
scale(torch.ones(1))
"""
    assert "time is up" in python(TIME_LIMIT + program, status=1).stderr


def test_while_a_patch_is_applied(python):
    program = """
import torchfix_fx
try:
    import multiprocessing.pool
except Preempted:
    print({each["name"]: each["state"] for each in torchfix_fx.status()["patches"]}["helpers-in-thread-pool"])
"""
    assert python(TIME_LIMIT + INTERRUPT_THE_POOLS_PATCH + program).stdout == "applied\n"


def test_just_after_a_patch_is_applied(python):
    program = """
import torchfix_fx
from torchfix_fx.engine import lifecycle
State = lifecycle.State

def interrupted_once(name, reason):
    if name == "applied":
        lifecycle.State = State
        signal.raise_signal(signal.SIGUSR2)
    return State(name, reason)

lifecycle.State = interrupted_once
try:
    import multiprocessing.pool
except Preempted:
    print({each["name"]: each["state"] for each in torchfix_fx.status()["patches"]}["helpers-in-thread-pool"])
"""
    assert python(TIME_LIMIT + program).stdout == "applied\n"


@pytest.mark.parametrize("error", ["Preempted", "KeyboardInterrupt"])
def test_a_submodule_can_be_imported_again_after_its_patch_was_interrupted(error, python):
    program = f"""
Preempted = {error}
try:
    import multiprocessing.pool
except Preempted:
    import multiprocessing.pool
    with multiprocessing.pool.ThreadPool(1) as pool:
        print(pool.apply_async(abs, [-2]).get(100))
"""
    assert python(TIME_LIMIT + INTERRUPT_THE_POOLS_PATCH + program).stdout == "2\n"
