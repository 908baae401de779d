"""`torchfix-fx status` and `torchfix-fx check`."""

import json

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
    assert ": active (" in text.splitlines()[0] and "\nexport\n  export-state " in text
    assert ("not-covered" in text) == (not torch.__version__.startswith("2.11."))


def test_strict_status_fails_when_off_or_stood_down(command):
    assert "turned off" in command("status", "--strict", status=1, TORCHFIX_FX_DISABLE="1").stdout
    done = command("status", "--strict", status=1, TORCHFIX_FX_GUARD="json:absent")
    assert "guard:json:absent stood down" in done.stdout.splitlines()[0]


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
    assert report["operations"] >= 8 and not report["faults"]
