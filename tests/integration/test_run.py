"""`torchfix-fx run` and TORCHFIX_FX_REPORT."""

import json
import os
import signal
import textwrap

import pytest
import torch

CALL_DURING_A_TRACE = """
import threading, torch
warm = torch.compile(lambda x: x + 1, backend="eager")
warm(torch.ones(1))
def traced(x):
    caller = threading.Thread(target=lambda: warm(torch.ones(1)), name="server")
    caller.start(), caller.join(60)
    return x
tracer = threading.Thread(target=lambda: torch.fx.symbolic_trace(traced), name="tracer")
tracer.start(), tracer.join(60)
"""


@pytest.fixture
def script(tmp_path):
    def write(code, name="script.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(code))
        return name

    return write


@pytest.mark.parametrize("how", [["app/main.py"], ["-m", "app.main"]])
def test_the_program_runs_as_under_python(how, script, command, python):
    code = """
        import os, sys
        print(sys.argv, sys.path[0], __name__, [name for name in os.environ if "TORCHFIX" in name])
        sys.exit(3)
    """
    script(code, "app/main.py")
    expected = python("", *how, "--json", status=3).stdout
    done = command("run", *how, "--json", "program.py", status=3)
    assert done.stdout == expected
    assert done.stderr.startswith("torchfix-fx: no trace") and len(done.stderr.splitlines()) <= 5


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("raise ValueError", 1),
        ("os._exit(4)", 4),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(30)", -signal.SIGINT),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(30)", -signal.SIGTERM),
    ],
)
def test_the_report_comes_however_it_ends(ending, status, script, command, tmp_path):
    program = script(
        f"import os, signal, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n{ending}"
    )
    assert "torchfix-fx: no trace" in command("run", "--json", "report.json", program, status=status).stderr
    assert json.loads((tmp_path / "report.json").read_text())["version"] == 1


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([], "name a script"),
        (["absent.py"], "no script"),
        (["-m", "absent"], "no module"),
        (["--trace", "absent/trace.json", "script.py"], "can't write"),
    ],
)
def test_errors_come_before_the_program_starts(arguments, error, script, command):
    script("print('started')")
    done = command("run", *arguments, status=2)
    assert error in done.stderr and not done.stdout


@pytest.mark.parametrize("option", ["--json", "--trace"])
@pytest.mark.parametrize(
    "content",
    [
        b"print('a week of work')",
        b"\x80\x02 weights",
        b'{"version": 1}',
        b'{"traceEvents": [{"name": "mm"}]}',
    ],
)
def test_a_file_of_the_users_is_not_overwritten(option, content, script, command, tmp_path):
    (tmp_path / "precious").write_bytes(content)
    done = command("run", option, "precious", script("print('started')"), status=2)
    assert "won't overwrite" in done.stderr and not done.stdout
    assert (tmp_path / "precious").read_bytes() == content


def test_a_file_that_the_program_has_written_is_not_overwritten(script, command, tmp_path):
    done = command("run", "--json", "results.json", script("open('results.json', 'w').write('[0.97]')"))
    assert (tmp_path / "results.json").read_text() == "[0.97]" and "did not write the report" in done.stderr


def test_an_earlier_runs_output_is_overwritten(script, command, tmp_path):
    program, pids = script("import torch; torch.fx.symbolic_trace(lambda x: x)"), set()
    (tmp_path / "report.json").touch()
    for _ in range(2):
        command("run", "--json", "report.json", "--trace", "trace.json", program)
        pids.add(json.loads((tmp_path / "report.json").read_text())["pid"])
    assert len(pids) == 2


def test_a_signal_that_the_program_handles_stays_its_own(script, command):
    code = """
        import os, signal
        signal.signal(signal.SIGUSR1, lambda *_: print("mine"))
        import torch
        os.kill(os.getpid(), signal.SIGUSR1)
    """
    done = command("run", script(code))
    assert done.stdout == "mine\n" and "SIGUSR1" not in done.stderr


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="fixed upstream")
def test_who_set_the_flag(script, command, tmp_path):
    program = script(CALL_DURING_A_TRACE)
    stock = command("run", "--stock", program).stderr
    assert (
        "server (script.py:6) could not call" in stock and "tracer was tracing traced (script.py:9)" in stock
    )
    assert "script.py:7 in traced" in stock
    patched = command("run", "--trace", "trace.json", program).stderr
    assert "races prevented:" in patched and "Traceback" not in patched
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    rows = {each["tid"]: each["args"]["name"] for each in events if each["ph"] == "M"}
    spans = {(rows[each["tid"]], each["name"]) for each in events if each["ph"] == "X"}
    assert spans == {("MainThread", "compile"), ("tracer", "trace")}


@pytest.mark.parametrize(
    ("options", "trigger"),
    [(["--stall", "1"], "time.sleep(4)"), ([], "os.kill(os.getpid(), signal.SIGUSR1); time.sleep(0.1)")],
)
def test_a_hang_is_described(options, trigger, script, command):
    code = f"""
        import os, signal, threading, time, torch
        from torchfix_fx.check.harness import Task, beside
        def hold(pause):
            threading.current_thread().name = "holder"
            torch.compile(lambda x: x + 1, backend=lambda graph, _: (pause(), graph)[1])(torch.ones(1))
        with beside(hold):
            waiter = Task(torch.compile(lambda x: x + 2, backend="eager"), torch.ones(1))
            waiter.thread.name = "waiter"
            waiter.wait_until_inside("__enter__")
            {trigger}
        waiter.result()
    """
    text = command("run", *options, script(code)).stderr
    assert all(words in text for words in ("lock is held by holder", "waiter waits for holder", "in hold"))


def test_one_report_for_each_process(python, tmp_path):
    code = """
        import os, torch
        torch.fx.symbolic_trace(lambda x: x)
        if os.fork():
            os.wait()
    """
    python(code, TORCHFIX_FX_REPORT="report.json", TORCHFIX_FX_DISABLE="1")
    assert os.listdir(tmp_path) == ["program.py"]
    python(code, TORCHFIX_FX_REPORT="report.json")
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("report.*.json")]
    assert sorted(report["counts"]["trace"] for report in reports) == [0, 1]
