"""Each kind of finding, planted in a program. The report has to name the right threads and lines."""

import json
import textwrap
from pathlib import Path

import pytest
import torch

PREAMBLE = """
import json, threading, time, torch, torchfix_fx
torchfix_fx.watch()
X, paused, resume = torch.ones(4), threading.Event(), threading.Event()

def pause():
    paused.set()
    assert resume.wait(60)

class Pausing(torch.nn.Linear):
    def forward(self, x):
        if threading.current_thread().name == "first":
            pause()
        return super().forward(x)

def pausing_backend(graph, inputs):
    pause()
    return graph

def second_waits():
    from torchfix_fx.recording import activities
    return any(each.kind == "wait" for each in activities.everything())

def overlap(first, second):
    threads = [threading.Thread(target=first, name="first"), threading.Thread(target=second, name="second")]
    threads[0].start()
    assert paused.wait(60)
    threads[1].start()
    deadline = time.monotonic() + 60
    while threads[1].is_alive() and time.monotonic() < deadline and not (ENDS_AT_A_WAIT and second_waits()):
        time.sleep(0.01)
    resume.set()
    [thread.join(60) for thread in threads]

ENDS_AT_A_WAIT, model = True, Pausing(4, 4)
def attend(x):
    return x + 1
warm = torch.compile(attend, backend="eager", dynamic=False)
warm(X)
"""
WITH_FX_FLAG = pytest.mark.skipif(torch.__version__ >= "2.14", reason="fixed upstream")


@pytest.fixture
def findings(python, tmp_path):
    """Returns the findings of a kind, with each place replaced by the comment on its line."""

    def run(kind, first, second, before=""):
        work = f"def first():\n    {first}  # first\ndef second():\n    {second}  # second\noverlap(first, second)\n"
        code = f"{PREAMBLE}{textwrap.dedent(before)}\n{work}print(json.dumps(torchfix_fx.report()))"
        done = python(code)
        assert "Traceback" not in done.stderr and "may be incomplete" not in done.stderr, done.stderr
        lines = {f"{tmp_path / 'program.py'}:{n}": line for n, line in enumerate(code.splitlines(), 1)}
        found = [each for each in json.loads(done.stdout)["findings"] if each["kind"] == kind]
        assert found and all(each["advice"] and each["at"] for each in found), done.stdout
        for each in found:
            for key in ("place", "other_place"):
                each[key] = lines.get(each[key], "").partition("# ")[2]
        return found

    return run


def who(found):
    return found["thread"], found["place"], found["other_thread"], found["other_place"]


SECOND_MEETS_FIRST = ("second", "second", "first", "first")
TRACE, EXPORT = "torch.fx.symbolic_trace(model)", "torch.export.export(model, (X,), strict=False)"
COMPILE = "torch.compile(lambda x: x * 2, backend=pausing_backend)(X)"
ATTENTION = "with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH): model(X)"
FUNCTIONAL = "torch.func.functional_call(model, {'bias': X}, (X,))"
JVP = "torch.func.jvp(model, (X,), (X,))"


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        pytest.param("fx-tracing-flag", TRACE, "warm(X)", marks=WITH_FX_FLAG),
        pytest.param(
            "compiling-flags",
            EXPORT,
            "torch.compiler.is_compiling()",
            marks=pytest.mark.skipif(torch.__version__ >= "2.16", reason="fixed upstream"),
        ),
        ("fx-hooks", TRACE, "torch.fx.symbolic_trace(lambda x: x + 1)"),
        ("wait", COMPILE, "warm(torch.ones(5))"),
        ("called-during-export", EXPORT, "with contextlib.suppress(Exception): model(X)"),
        ("shared-functional-call", FUNCTIONAL, FUNCTIONAL),
        ("attention-backends", ATTENTION, ATTENTION),
        ("forward-mode", JVP, f"with contextlib.suppress(Exception): {JVP}"),
    ],
)
def test_overlap(kind, first, second, findings):
    first = f"with contextlib.suppress(RuntimeError): {first}" if kind == "forward-mode" else first
    assert who(findings(kind, first, second, "import contextlib")[0]) == SECOND_MEETS_FIRST


def test_shared_compile(findings):
    before = "shared = torch.compile(lambda x: x * 2, backend=pausing_backend)"
    (found,) = findings("compile-once", "shared(X)", "shared(X)", before)
    assert who(found)[:3] == SECOND_MEETS_FIRST[:3]


def test_wait_that_gives_up(findings):
    before = """
        from torchfix_fx.isolation import lock_order, locks, progress
        progress.PATIENCE_SECONDS, ENDS_AT_A_WAIT, lock = 0.3, False, locks.Lock(lock_order.CACHE_GETTER)
    """
    (found,) = findings("wait-gave-up", "with lock.hold(): pause()", "with lock.hold(): pass", before)
    assert who(found)[:3] == SECOND_MEETS_FIRST[:3] and found["seconds"] >= 0.3


def test_recompile_names_the_guard(findings):
    _, found = findings("compile", "pause()", "warm(torch.ones(5))")
    assert who(found)[:2] == ("second", "second") and found["seconds"] > 0
    assert all(words in found["message"] for words in ("attend", "compile 2", "size mismatch"))


@pytest.mark.parametrize(
    ("kind", "work"),
    [
        ("trace", TRACE),
        ("export", EXPORT),
        ("recompile-limit", "[warm(torch.ones(size)) for size in range(5, 15)]"),
        ("backward-compile", "torch.compile(lambda x: x @ model.bias, backend='aot_eager')(X).backward()"),
    ],
)
def test_work(kind, work, findings):
    (found,) = findings(kind, "pause()", work)
    assert who(found)[:2] == ("second", "second")


def test_default_dtype(findings):
    load = "torch.set_default_dtype(torch.bfloat16), pause(), torch.set_default_dtype(torch.float32)"
    (found,) = findings("default-dtype", load, "[warm(X) for _ in range(3)]")
    assert who(found) == ("first", "first", "second", "second")
    assert "bfloat16" in found["message"] and "3 compiled calls" in found["message"]


def test_seed(findings):
    found = findings("seed-set", "warm(X), pause()", "torch.manual_seed(1)")[-1]
    assert who(found)[:2] == ("second", "second") and found["possible"]


def test_replayed_draws(findings):
    before = """
        torch.manual_seed(0)
        drawn = threading.Event()
        sample = lambda: (paused.wait(60), torch.rand(4), drawn.set(), time.sleep(60))
        threading.Thread(target=sample, name="sampler", daemon=True).start()
    """
    (found,) = findings("draws-replayed", COMPILE, "drawn.wait(60)", before)
    assert who(found)[:2] == ("first", "first") and found["message"].startswith("possible")


@pytest.mark.parametrize(("dropout", "alarms"), [(0.0, 0), (0.5, 1)])
def test_a_replay_is_reported_only_if_the_stream_has_moved(dropout, alarms, python):
    code = f"""
def step(between):
    x = torch.ones(50, requires_grad=True)
    drop = lambda x: torch.nn.functional.dropout(x, {dropout}) * x
    y = torch.utils.checkpoint.checkpoint(drop, x, use_reentrant=False)
    between()
    y.sum().backward()
overlap(lambda: step(pause), lambda: step(bool))
found = torchfix_fx.report()["findings"]
print(json.dumps([each["other_thread"] for each in found if each["kind"] == "draws-replayed"]))
"""
    assert json.loads(python(PREAMBLE + code).stdout) == ["first"] * alarms


def test_a_seed_does_not_blame_a_thread_that_only_waits(findings):
    (found,) = findings(
        "seed-set", "torch.manual_seed(1), pause()", "torch.manual_seed(2)", "torch.manual_seed(0)"
    )
    assert (found["thread"], found["other_thread"]) == ("second", "first")


def test_models_that_share_a_decorator_are_told_apart(findings):
    before = """
        def decorate(forward):
            def wrapper(self, x):
                return forward(self, x)
            return wrapper
        class Draft(torch.nn.Module):
            forward = decorate(lambda self, x: x + 1)
        class Target(torch.nn.Module):
            forward = decorate(lambda self, x: x * 2)
    """
    work = "[torch.compile(kind(), backend='eager')(X) for kind in (Draft, Target, torch.nn.Tanh)]"
    subjects = [each["subject"] for each in findings("compile", "pause()", work, before)]
    assert subjects == ["attend", "Draft", "Target", "Tanh"]


def test_one_thread_has_no_race_and_no_extra_compile(python):
    code = """
torch.manual_seed(0), torch.set_default_dtype(torch.float64), torch.set_default_dtype(torch.float32)
torch.fx.symbolic_trace(model), torch.export.export(model, (X,), strict=False), warm(X)
torch.utils.checkpoint.checkpoint(torch.nn.Dropout(), X.clone().requires_grad_(), use_reentrant=False).sum().backward()
assert not torchfix_fx.report()["overlaps"] and not torchfix_fx.report()["in_flight"]
print(json.dumps({kind: count for kind, count in torchfix_fx.report()["counts"].items() if count}))
"""
    assert json.loads(python(PREAMBLE + code).stdout) == {"compile": 1, "export": 1, "trace": 1}


def test_not_watching_changes_nothing(python):
    python("""
        import sys, torch._dynamo, torchfix_fx
        assert not [name for name in sys.modules if name.startswith("torchfix_fx.recording")]
        assert not torchfix_fx.report()["watching"]
        assert not [each for each in torchfix_fx.status()["patches"] if each["name"].startswith("watch-")]
    """)


def test_the_patch_of_each_scenario_is_counted(python):
    program = Path(__file__).with_name("programs") / "watched_scenarios.py"
    outcomes = [json.loads(line) for line in python(program.read_text(), seconds=900).stdout.splitlines()]
    assert not "\n".join(each["detail"] for each in outcomes if each["result"] == "fault")
    assert sum(each["result"] == "ok" for each in outcomes) >= 25
