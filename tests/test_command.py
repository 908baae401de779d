"""The command line, the stress test and the example."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchfix_fx.patches.catalogue import PATCHES

EXAMPLE = Path(__file__).parent.parent / "examples" / "threaded_drafters.py"


def command(*arguments, status=0, **variables):
    program = Path(sys.executable).with_name("torchfix-fx")
    done = subprocess.run(
        [program, *arguments], env={**os.environ, **variables}, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def test_status():
    report = json.loads(command("status", "--json").stdout)
    assert report["hook_fires"] and report["torch"] == torch.__version__
    assert [each["name"] for each in report["patches"]] == [patch.name for patch in PATCHES]
    assert [each["name"] for each in report["patches"] if each["state"] in ("waiting", "stood-down")] == [
        "transformers-flex-cache"
    ]
    assert "hook: turned off" in command("status", TORCHFIX_FX_DISABLE="1").stdout


def test_check_fails_when_a_patch_is_missing():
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


def test_stress():
    report = json.loads(command("check", "--stress", "5", "--json").stdout)
    assert report["operations"] >= 8 and not report["faults"]


def test_example(python):
    source = EXAMPLE.read_text()
    assert "import torchfix" not in source
    assert "ok on torch" in python(source).stdout
    assert "FAILED" in python(source, status=1, seconds=300, TORCHFIX_FX_DISABLE="1").stdout
