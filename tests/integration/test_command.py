"""`torchfix-fx status` and `torchfix-fx check`."""

import json
import linecache

import pytest
import torch

from torchfix_fx.patches.catalogue import PATCHES


def test_status(command):
    report = json.loads(command("status", "--json", "--edits", "--strict").stdout)
    assert report["hook_fires"] and report["torch"] == torch.__version__
    assert [each["name"] for each in report["patches"]] == [patch.name for patch in PATCHES]
    assert {each["subject"] for each in report["patches"] if each["state"] == "waiting"} <= {
        "libraries",
        "export",
    }
    assert {each["how"] for each in report["edits"]} == {"set", "wrapped", "recompiled", "class changed"}
    assert {"switch-interval", "fork-child", "export-builtins"} <= {
        each["patch"] for each in report["effects"]
    }


def test_status_as_text(command):
    text = command("status").stdout
    assert ": active (" in text.splitlines()[0] and "\nexport\n  export-compile-lock " in text
    assert "Makes threads that need the same compile share it." in text and "its probe passed" not in text
    if not torch.__version__.startswith("2.11."):
        assert text.index("\nneeds attention\n") < text.index("  not-covered") < text.index("\nautograd\n")


def test_every_patch_says_what_it_is_for(command):
    assert all(each["purpose"] for each in json.loads(command("status", "--json").stdout)["patches"])


def test_check_lists_the_scenarios_of_a_patch_and_runs_none(command):
    rows = json.loads(command("check", "--list", "--json", "compile-once").stdout)["scenarios"]
    assert {each["patch"] for each in rows} == {"compile-once"} and "verdict" not in rows[0]
    lines = command("check", "--list", "compile-once").stdout.splitlines()
    assert [line.split()[0] for line in lines] == [each["name"] for each in rows]


def test_strict_status_fails_when_off_or_stood_down(command):
    assert "turned off" in command("status", "--strict", status=1, TORCHFIX_FX_DISABLE="1").stdout
    done = command("status", "--strict", status=1, TORCHFIX_FX_GUARD="json:absent")
    assert "guard:json:absent stood down" in done.stdout.splitlines()[0]


def test_status_goes_on_if_a_guards_module_raises(script, command):
    script("raise KeyError('MODEL_PATH')", "service.py")
    done = command("status", "--strict", TORCHFIX_FX_GUARD="service:get")
    assert "importing service raised KeyError('MODEL_PATH')" in done.stderr
    assert ["guard:service:get", "waiting"] in [line.split()[:2] for line in done.stdout.splitlines()]


@pytest.mark.parametrize("variable", ["DISABLE", "ENABLE", "ONLY", "GUARD"])
def test_strict_status_fails_on_a_name_that_it_does_not_know(variable, command):
    done = command("status", "--strict", status=1, **{f"TORCHFIX_FX_{variable}": "fx-hoks"})
    assert f"TORCHFIX_FX_{variable} has unknown fx-hoks" in done.stdout.splitlines()[0]


def test_diff_shows_every_recompiled_function_and_where_its_hooks_are(command):
    report = json.loads(command("status", "--diff", "--edits", "--json").stdout)
    recompiled = {each["patch"] for each in report["edits"] if each["how"] == "recompiled"}
    assert recompiled == {patch for each in report["diffs"] for patch in each["patches"]}
    for function in report["diffs"]:
        for hook in function["hooks"]:
            definition = "".join(linecache.getlines(hook["file"])[hook["line"] - 1 :][:3])
            assert hook["object"].strip("<>") in definition, hook
        assert any(hook["name"].partition(".")[0] in function["diff"] for hook in function["hooks"]), function


def test_diff_of_one_patch_as_text(command):
    text = command("status", "--diff", "Graph_Code").stdout
    assert text.count("+++ what runs") == 2 and "one_key_each of graph-code, at " in text
    assert "+        with _torchfix_fx_0.run([self])" in text
    assert "graph-code" in command("status", "--diff", "nonsense", status=2).stderr


def test_check_fails_when_a_patch_is_missing(command):
    done = command("check", "Eager_Module_During_Trace", "--json", status=1, TORCHFIX_FX_DISABLE="fx-hooks")
    assert [each["verdict"] for each in json.loads(done.stdout)["scenarios"]] == ["failing"]
    assert "eager-module-during-trace" in command("check", "nonsense", status=2).stderr


@pytest.mark.parametrize(
    ("run", "detail"), [("os.abort", "crashed with SIGABRT"), ("lambda: time.sleep(30)", "hung")]
)
def test_a_crash_or_a_hang_is_an_outcome(run, detail, python):
    code = f"""
        import os, pathlib, time
        from torchfix_fx.check import harness, worker
        worker.FORKED_SECONDS = 0.5
        run = {run}
        print(worker.run_apart(harness.Scenario("x", run, None, False, False, False), pathlib.Path(), bool)["detail"])
    """
    assert python(code).stdout.strip() == detail


def test_stress(command):
    report = json.loads(command("check", "--stress", "5", "--json").stdout)
    assert report["operations"] - report["first_uses"] >= 8 and not report["faults"]


def test_stress_finds_stock_torchs_races(command):
    done = command("check", "--stress", "120", "--json", status=1, TORCHFIX_FX_DISABLE="1")
    assert json.loads(done.stdout)["faults"]
