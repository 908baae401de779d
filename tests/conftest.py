import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from torchfix_fx import log
from torchfix_fx.isolation import lock_order


def environment(**variables):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("TORCHFIX_FX_")}
    return {**clean, "OMP_NUM_THREADS": "1", **variables}


@pytest.fixture
def python(tmp_path):
    """Runs a program in a new interpreter, in a folder of its own, and returns the finished process."""

    def run(code, *flags, status=0, seconds=200, **variables):
        (tmp_path / "program.py").write_text(textwrap.dedent(code))
        done = subprocess.run(
            [sys.executable, *flags, "program.py"],
            cwd=tmp_path,
            env=environment(**variables),
            capture_output=True,
            text=True,
            timeout=seconds,
        )
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def script(tmp_path):
    """Writes a file into that same folder."""

    def write(code, name="script.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(code))
        return name

    return write


@pytest.fixture
def start(tmp_path):
    """Starts one of the environment's commands there, in a process group of its own, which is killed afterwards."""
    started = []

    def run(name, *arguments, stdin=subprocess.DEVNULL, **variables):
        started.append(
            subprocess.Popen(
                [Path(sys.executable).with_name(name), *arguments],
                cwd=tmp_path,
                env=environment(**variables),
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=os.setpgrp,
            )
        )
        return started[-1]

    yield run
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate(timeout=60)


@pytest.fixture
def eventually():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)
        return result

    return wait


@pytest.fixture
def command(tmp_path):
    """Runs `torchfix-fx` in that same folder."""

    def run(*arguments, status=0, **variables):
        done = subprocess.run(
            [Path(sys.executable).with_name("torchfix-fx"), *map(str, arguments)],
            cwd=tmp_path,
            env=environment(**variables),
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(autouse=True)
def fresh_warnings(monkeypatch):
    monkeypatch.setattr(log, "_seen", set())


@pytest.fixture(autouse=True)
def lock_violations(monkeypatch):
    """Every test fails if it takes locks out of their order. The scenarios and the stress test do so too."""
    violations = []
    monkeypatch.setattr(lock_order, "on_violation", [violations.append])
    yield violations
    assert not violations
