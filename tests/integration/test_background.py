"""compile_in_background. Most cases are in programs/background_cases.py."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROGRAMS = Path(__file__).with_name("programs")
pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="older releases compile in the call")

# Its compile never ends by itself, and is inside torch's C++ for most of the time.
WITH_A_COMPILE_PENDING = """
import os, sys, threading, torch, torchfix_fx
began = threading.Event()
def endless(graph, inputs):
    began.set()
    while True:
        torch.ones(200, 200) @ torch.ones(200, 200)
fast = torchfix_fx.compile_in_background(lambda x: x + 1, backend=endless)
fast(torch.ones(2)), fast(torch.ones(3))
assert began.wait(100)
"""


def run(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=1200, **variables
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_cases():
    run("-m", "pytest", "-q", "--show-capture=no", "-p", "no:cacheprovider", PROGRAMS / "background_cases.py")


def test_no_change_during_a_compile_gives_wrong_code():
    results = json.loads(run(PROGRAMS / "changes_during_a_compile.py", "background", "29"))
    assert results["kinds"] >= 20 and results["trials"] > 200
    assert not results["wrong"] and "errors" not in results


@pytest.mark.parametrize("enabled", ["", "steady-compiles"])
def test_the_same_changes_during_an_ordinary_compile(enabled, python):
    program = (PROGRAMS / "changes_during_a_compile.py").read_text()
    done = python(
        f"import sys; sys.argv[1:] = ['inline', '61']\n{program}", seconds=900, TORCHFIX_FX_ENABLE=enabled
    )
    assert bool(json.loads(done.stdout)["wrong"]) == (not enabled)


def test_exit_with_a_compile_pending(python):
    assert python(WITH_A_COMPILE_PENDING + "sys.exit(3)", status=3).stderr == ""


def test_ctrl_c_while_waiting_for_compiles(python):
    ending = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
torchfix_fx.wait_for_compiles(100)
"""
    done = python(WITH_A_COMPILE_PENDING + ending, status=-signal.SIGINT)
    assert done.stderr.rstrip().endswith("KeyboardInterrupt")


def test_a_fork_waits_for_the_running_compile_and_the_child_has_a_backlog_of_its_own(python):
    program = """
    import os, sys, threading, time, torch, torchfix_fx
    from torchfix_fx.isolation.compiling_threads import dynamo_lock
    began, deadline = threading.Event(), time.monotonic() + 100
    def until_the_fork_waits(graph, inputs):
        while not began.is_set() or dynamo_lock.first_waiter is None and inputs[0].numel() == 2:
            began.set()
            assert time.monotonic() < deadline
        return graph
    fast = torchfix_fx.compile_in_background(
        lambda x: (x * 2, torch.compiler.is_dynamo_compiling()), backend=until_the_fork_waits, dynamic=False
    )
    fast(torch.ones(2)), fast(torch.ones(3))
    assert began.wait(100)
    if os.fork() == 0:
        assert torchfix_fx.wait_for_compiles(0)
        print(fast(torch.ones(2))[1], end=" ")
        print(fast(torch.ones(3))[1], torchfix_fx.wait_for_compiles(100), fast(torch.ones(3))[1])
        sys.exit()
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(program).stdout == "True False True True\n"


def test_the_setting_reaches_every_way_to_call_torch_compile(python):
    program = """
    import torch, torchfix_fx
    class Model(torch.nn.Module):
        def forward(self, x):
            return x + 1, torch.compiler.is_dynamo_compiling()
    in_place = Model()
    in_place.compile(backend="eager")
    decorated = torch.compile(backend="eager")(lambda x: (x + 2, torch.compiler.is_dynamo_compiling()))
    for compiled in (in_place, decorated):
        print(compiled(torch.ones(1))[1], torchfix_fx.wait_for_compiles(100), compiled(torch.ones(1))[1])
    torch.export.export(torch.nn.Tanh(), (torch.ones(1),), strict=True)
    """
    assert python(program, TORCHFIX_FX_ENABLE="background-compile").stdout == "False True True\n" * 2


def test_a_module_can_warm_its_model_up_as_it_is_imported(python, script):
    module = """
    import torch, torchfix_fx
    SCALE = 2
    class Layer(torch.nn.Module):
        def forward(self, x):
            return x * SCALE, torch.compiler.is_dynamo_compiling()
    fast = torchfix_fx.compile_in_background(torch.nn.Sequential(Layer()), backend="eager")
    print(fast(torch.ones(1))[1], torchfix_fx.wait_for_compiles(60), fast(torch.ones(1))[1])
    """
    script(module, "application.py")
    assert python("import application").stdout == "False True True\n"


def test_compiles_leave_the_seeds_of_thread_streams_alone(python):
    program = """
    import threading, torch, torchfix_fx
    torch.manual_seed(0)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert torchfix_fx.wait_for_compiles(100)
    threading.Thread(target=lambda: print(torch.initial_seed())).start()
    """
    seeds = [
        python(program, TORCHFIX_FX_ENABLE=f"thread-streams{more}").stdout
        for more in ("", ",background-compile")
    ]
    assert seeds[0] == seeds[1] != ""


def test_nothing_is_loaded_until_it_is_asked_for(python):
    python("""
    import sys, torch, torchfix_fx
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert torchfix_fx.wait_for_compiles(0)
    assert not [name for name in sys.modules if "patches.background" in name or "checked_compiles" in name]
    """)


@pytest.mark.parametrize("disabled", ["1", "compile-once"])
def test_without_its_patches_it_compiles_in_the_call_and_says_so_once(disabled, python):
    program = """
    import torch, torchfix_fx
    def add(x):
        return x + 1, torch.compiler.is_dynamo_compiling()
    for _ in range(2):
        fast = torchfix_fx.compile_in_background(add, backend="eager")
        assert fast(torch.ones(1))[1]
    """
    assert python(program, TORCHFIX_FX_DISABLE=disabled).stderr.count("will compile in the call") == 1
