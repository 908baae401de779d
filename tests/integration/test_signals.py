"""A watched program takes signals as it does unwatched."""

import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

WAYS = {
    "run": (["torchfix-fx", "run"], {}),
    "setting": (["python"], {"TORCHFIX_FX_REPORT": "report.json"}),
}
NOTES_SIGNALS = """
    import os, signal, sys, time
    seen = []
    def note(number, frame):
        seen.append(number)
        open("seen", "w").close()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, note)
    open(f"ready.{os.getpid()}", "w").close()
    deadline = time.monotonic() + 100
    while signal.SIGHUP not in seen and time.monotonic() < deadline:
        time.sleep(0.01)
    print(*seen)
"""


@pytest.fixture
def ready(tmp_path, eventually):
    """Waits for the program, and returns its pid."""
    return lambda: int(eventually(lambda: list(tmp_path.glob("ready.*")))[0].suffix[1:])


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


@pytest.mark.parametrize("way", WAYS)
def test_the_handlers_look_the_same(way, script, start):
    program = script(
        "import signal, torch; print([signal.getsignal(each) for each in signal.valid_signals()])"
    )
    watched, plain = start(*WAYS[way][0], program, **WAYS[way][1]), start("python", program)
    assert watched.communicate(timeout=120)[0] == plain.communicate(timeout=120)[0] != ""


@pytest.mark.parametrize("way", WAYS)
def test_a_signal_that_the_program_blocks_waits_for_it(way, script, start):
    code = """
        import os, signal, torch
        print(signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]))
        os.kill(os.getpid(), signal.SIGTERM)
        print(signal.sigtimedwait([signal.SIGTERM], 60).si_signo == signal.SIGTERM)
    """
    process = start(*WAYS[way][0], script(code), **WAYS[way][1])
    assert process.communicate(timeout=120)[0] == "set()\nTrue\n"


@pytest.mark.parametrize("way", WAYS)
def test_signals_reach_a_program_that_waits_in_cpp(way, script, start, ready, eventually, tmp_path):
    code = """
        import os, torch
        os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), 2)
        open(f"ready.{os.getpid()}", "w").close()
        torch.futures.Future().wait()
    """
    process = start(*WAYS[way][0], script(code), **WAYS[way][1])
    ready()
    process.send_signal(signal.SIGUSR1)
    eventually(lambda: "in wait" in (tmp_path / "errors").read_text())
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM


def test_a_forked_child_prints_its_own_stacks(script, command):
    code = """
        import os, signal, time
        def in_the_child():
            os.kill(os.getpid(), signal.SIGUSR1), time.sleep(1), os._exit(0)
        os.wait() if os.fork() else in_the_child()
    """
    text = command("run", script(code)).stderr
    assert text.count("SIGUSR1") == 1 and "in in_the_child" in text


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_each_signal_comes_once(send, number, script, start, ready, eventually, tmp_path):
    process = start("torchfix-fx", "run", script(NOTES_SIGNALS))
    ready()
    send(process.pid, number)
    eventually((tmp_path / "seen").exists)
    process.send_signal(signal.SIGHUP)  # It is forwarded after any second copy.
    assert process.communicate(timeout=60)[0] == f"{number:d} {signal.SIGHUP:d}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_program_stops_goes_on_and_is_killed_with_the_command(send, script, start, ready, eventually):
    process = start("torchfix-fx", "run", script(NOTES_SIGNALS))
    both = (process.pid, ready())
    for _ in range(2):
        send(process.pid, signal.SIGTSTP)
        eventually(lambda: set(map(state_of, both)) == {"T"}, 30)
        send(process.pid, signal.SIGCONT)
        eventually(lambda: "T" not in map(state_of, both), 30)
    process.kill()
    eventually(lambda: state_of(both[1]) == "Z", 30)


def test_the_program_keeps_the_terminal(script, start):
    keyboard, terminal = pty.openpty()
    process = start("torchfix-fx", "run", script("import os; print(os.isatty(0), input())"), stdin=terminal)
    os.write(keyboard, b"typed\n")
    assert process.communicate(timeout=60)[0] == "True typed\n"
    os.close(keyboard)
    os.close(terminal)


def test_a_signal_to_the_group_reaches_a_program_that_has_left_it(script, start, ready):
    process = start("torchfix-fx", "run", script("\n    import os; os.setpgrp()" + NOTES_SIGNALS))
    ready()
    os.killpg(process.pid, signal.SIGHUP)
    assert process.communicate(timeout=60)[0] == f"{signal.SIGHUP:d}\n"


def test_the_programs_own_faulthandler_works_after_it_has_reset_the_signal(script, command):
    code = """
        import faulthandler, signal
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        faulthandler.register(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
    """
    assert "most recent call first" in command("run", script(code)).stderr


def test_a_daemons_files_are_its_own(script, command, tmp_path):
    code = """
        import os, signal
        for number in range(20):
            if os.fork() == 0:
                os.closerange(3, 1024)
                files = [os.open(f"own.{number}.{each}", os.O_WRONLY | os.O_CREAT) for each in range(8)]
                signal.raise_signal(signal.SIGUSR1)
                os._exit(0)
            os.wait()
    """
    command("run", script(code))
    assert [each.read_text() for each in tmp_path.glob("own.*")] == [""] * 160


def test_a_pipe_that_the_program_closes_is_closed(script, tmp_path):
    read_end, write_end = os.pipe()
    program = script(f"import os; os.close({write_end}); input()")
    arguments = [Path(sys.executable).with_name("torchfix-fx"), "run", program]
    with subprocess.Popen(arguments, cwd=tmp_path, stdin=subprocess.PIPE, pass_fds=[write_end]) as process:
        os.close(write_end)
        is_closed = select.select([read_end], [], [], 60)[0]
        process.communicate(b"\n", timeout=60)
    os.close(read_end)
    assert is_closed
