"""`torchfix-fx run` and TORCHFIX_FX_REPORT."""

import json
import os
import signal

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


@pytest.mark.parametrize("how", [["app/main.py"], ["-m", "app.main"]])
def test_the_program_runs_as_under_python(how, script, command, python):
    code = """
        import os, sys
        print(sys.argv, sys.path[0], __name__, [name for name in os.environ if name.startswith("TORCHFIX")])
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
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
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
        (["--trace", "absent/trace.json", "script.py"], "--trace: can't write"),
        (["--json", "new.json", "--trace", "logs/", "script.py"], "--trace: can't write"),
        (["--json", "~logs/report.json", "script.py"], "--json: can't write"),
        (["--json", "o", "--trace", "./o", "script.py"], "the same file"),
        (["--fail-on", "race,rase", "script.py"], "no group or kind is called 'rase'"),
        (["--stall", "soon", "script.py"], "such as 10s"),
    ],
)
def test_errors_come_before_the_program_starts(arguments, error, script, command, tmp_path):
    script("print('started')")
    done = command("run", *arguments, status=2)
    assert error in done.stderr and not done.stdout
    assert os.listdir(tmp_path) == ["script.py"]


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
    rows = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    spans = {(rows[each["tid"]], each["name"]) for each in events if each["ph"] == "X"}
    assert spans == {
        ("MainThread", "compile"),
        ("MainThread", "<lambda>"),
        ("tracer", "trace"),
        ("tracer", "traced"),
    }


@pytest.mark.parametrize(
    ("options", "trigger"),
    [(["--stall", "1s"], "time.sleep(4)"), ([], "os.kill(os.getpid(), signal.SIGUSR1); time.sleep(1)")],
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


@pytest.mark.parametrize("setting", ["logs/", "logs/report.json", "~logs/report.json", "1", "0", "off"])
def test_a_report_setting_that_cannot_be_used(setting, python, tmp_path):
    code = """
        import sys, torch, torchfix_fx
        print("started", torchfix_fx.report()["fixes_on"], file=sys.stderr)
    """
    *warnings, last = python(code, TORCHFIX_FX_REPORT=setting).stderr.splitlines()
    assert last == "started True" and os.listdir(tmp_path) == ["program.py"]
    assert [f"TORCHFIX_FX_REPORT={setting}:" in each for each in warnings] == [True] * (
        setting not in ("0", "off")
    )


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "ctypes.string_at(0)"])
def test_the_report_survives_a_sudden_end(ending, python, tmp_path):
    code = f"import ctypes, os, torch\nfor _ in range(30): torch.fx.symbolic_trace(lambda x: x)\n{ending}"
    assert python(code, status=None, TORCHFIX_FX_REPORT="r-{pid}.json").returncode < 0
    (report,) = tmp_path.glob("r-*.json")
    assert json.loads(report.read_text())["counts"]["trace"] == 30


def test_os_exit_can_be_the_target_of_a_spawned_process(script, command):
    code = """
        import multiprocessing, os
        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=os._exit, args=[3])
            process.start()
            process.join(60)
            print(process.exitcode)
    """
    assert command("run", script(code)).stdout == "3\n"


def test_a_shell_script_is_found_in_the_current_folder(script, command, tmp_path):
    (tmp_path / script("#!/bin/sh\necho started", "job.sh")).chmod(0o755)
    assert command("run", "job.sh").stdout == "started\n"


def test_json_goes_to_stdout(script, command):
    done = command("run", "--json", "-", script("import torch; torch.fx.symbolic_trace(lambda x: x)"))
    assert json.loads(done.stdout)["counts"]["trace"] == 1


@pytest.mark.parametrize(
    ("kinds", "ending", "status"),
    [("Races,error", 0, 0), ("work", 0, 1), ("fallback, trace", 0, 1), ("trace", 5, 5)],
)
def test_fail_on(kinds, ending, status, script, command):
    program = script(f"import torch; torch.fx.symbolic_trace(lambda x: x); raise SystemExit({ending})")
    assert ("found trace" in command("run", "--fail-on", kinds, program, status=status).stderr) == bool(
        status
    )


def test_a_finding_names_its_test(script, command):
    script("import torch\ndef test_it(): torch.fx.symbolic_trace(lambda x: x)", "test_mine.py")
    report = json.loads(command("run", "--json", "-", "pytest", "-q").stdout.splitlines()[-1])
    assert [each["test"] for each in report["findings"]] == ["test_mine.py::test_it"]


def test_an_all_clear_says_what_was_watched(script, command):
    assert "nothing was watched" in command("run", "sh", "-c", "exit 0").stderr
    program = script("import torch; torch.fx.symbolic_trace(lambda x: x)")
    assert "that are watched, in 1 process" in (text := command("run", program).stderr)
    assert text.endswith("\nTORCHFIX_FX_ONLY=none\n")
    for text in (command("run", "--stock", program), command("run", program, TORCHFIX_FX_ONLY="none")):
        assert "most races can't be seen" in text.stderr and "ONLY=" not in text.stderr


def test_the_only_line_keeps_the_program_working(script, command, python):
    line = command("run", script(CALL_DURING_A_TRACE)).stderr.splitlines()[-1]
    name, _, patches = line.partition("=")
    assert ("fx-tracing-flag" in patches) == (torch.__version__ < "2.14") and "export-state" not in patches
    assert not python(CALL_DURING_A_TRACE, **{name: patches}).stderr


def test_work_in_flight(script, command, tmp_path):
    code = """
        import json, os, threading, time, torch
        entered = threading.Event()
        def backend(graph, inputs):
            entered.set(), time.sleep(100)
        def start(name, function):
            threading.Thread(target=function, args=(torch.ones(1),), name=name, daemon=True).start()
        behind = torch.compile(lambda x: x * 2, backend="eager")
        start("stuck", torch.compile(torch.nn.Tanh(), backend=backend))
        assert entered.wait(60)
        start("behind", behind)
        deadline = time.monotonic() + 60
        while not (os.path.exists("r.json") and json.load(open("r.json"))["counts"]["wait"]):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        os.kill(os.getpid(), 15)
    """
    done = command("run", "--json", "r.json", "--trace", "t.json", script(code), status=-signal.SIGTERM)
    assert "unfinished at the end" in done.stderr and "has been compiling Tanh" in done.stderr
    in_flight = json.loads((tmp_path / "r.json").read_text())["in_flight"]
    assert {(each["thread"], each["kind"]) for each in in_flight} == {
        ("stuck", "compile"),
        ("behind", "wait"),
    }
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    rows = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    assert [(each["ph"], rows[each["tid"]]) for each in events if "id" in each] == [
        ("s", "behind"),
        ("f", "stuck"),
    ]
