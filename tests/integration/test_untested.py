"""Releases of torch, of the libraries and of Python that are newer than those tested."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchfix_fx.editing.declaration import covers
from torchfix_fx.patches.catalogue import PATCHES
from torchfix_fx.patches.fingerprints import FINGERPRINTS, TESTED
from torchfix_fx.recording.catalogue import WATCHERS

READER = Path(__file__).parents[2] / "tools" / "patched_functions.py"
PROGRAM = Path(__file__).with_name("programs") / "newer_release.py"
KEY = '        key = f"<eval_with_key>.{self.next_id}"\n'


@pytest.fixture(scope="module")
def reading():
    variables = {**os.environ, "TORCHFIX_FX_DISABLE": "1"}
    return json.loads(subprocess.check_output([sys.executable, READER], env=variables, timeout=300))


@pytest.fixture(scope="module")
def installed(reading):
    """The fingerprints of the installed releases."""
    return {
        patch: [f"{name} {digest}" for name, digest, _ in functions]
        for patch, functions in reading["functions"].items()
    }


@pytest.fixture
def on_newer(installed, python, tmp_path):
    """Returns status(), the names of the patches that stood down, and the package's warnings."""

    def run(*arguments, table=installed, **variables):
        (tmp_path / "table.json").write_text(json.dumps(table))
        code = f"import runpy, sys; sys.argv[1:] = {['table.json', *arguments]}; runpy.run_path({str(PROGRAM)!r})"
        done = python(code, **variables)
        status = json.loads(done.stdout)
        stood_down = {
            each["name"]: each["reason"] for each in status["patches"] if each["state"] == "stood-down"
        }
        assert status["is_refused"] == bool(stood_down)
        return status, stood_down, [line for line in done.stderr.splitlines() if "torchfix-fx:" in line]

    return run


def test_every_patch_for_the_newest_torch_has_fingerprints():
    newest = f"{TESTED['torch']}.0"
    assert FINGERPRINTS.keys() == {each.name for each in (*PATCHES, *WATCHERS) if covers(each, newest)}


def test_recorded_fingerprints_are_those_of_the_tested_releases(reading, installed):
    tested = tuple(name for name, version in reading["versions"].items() if version == TESTED[name])
    if not tested:
        pytest.skip("no installed package is at its newest tested release")

    def of_tested(entries):
        return [each for each in entries if each.replace(":", ".").partition(".")[0] in tested]

    found = {patch: of_tested(entries) for patch, entries in installed.items() if of_tested(entries)}
    assert found and found == {patch: of_tested(FINGERPRINTS[patch]) for patch in found}


def test_a_release_with_new_comments_keeps_every_patch(on_newer):
    notes = f'        """A docstring."""\n        # A comment.\n{KEY.replace("key =", "key: str =")}'
    status, stood_down, warnings = on_newer("torch", "torch.fx.graph_module", KEY, notes)
    assert status["untested"]["torch"] == torch.__version__ and not stood_down and not warnings


def test_a_changed_body_stands_down_its_patch_alone(on_newer):
    change = ("torch", "torch.fx.graph_module", KEY, f"        self.next_id += 0\n{KEY}")
    _, stood_down, (warning,) = on_newer(*change)
    assert list(stood_down) == ["graph-code"] and "_get_key has changed" in stood_down["graph-code"]
    assert torch.__version__ in warning and "TORCHFIX_FX_ENABLE=untested" in warning
    assert on_newer(*change, TORCHFIX_FX_ENABLE="Untested")[1:] == ({}, [])


def test_a_new_user_of_a_global_stands_its_patch_down(on_newer):
    old = "__all__ = ["
    new = f"def newcomer():\n    return current_meta\n\n\n{old}"
    assert "newcomer" in on_newer("torch", "torch.fx.traceback", old, new)[1]["node-metadata"]


def test_patches_that_need_a_changed_one_go_too_with_one_warning(on_newer, installed):
    table = {
        **installed,
        "unseen-by-dynamo": [*installed["unseen-by-dynamo"], "torch:removed 0"],
        "graph-code": [],
    }
    status, stood_down, warnings = on_newer("torch", table=table)
    assert "torch:removed has gone" in stood_down["unseen-by-dynamo"] and len(warnings) == 1
    assert "depends on" in stood_down["fx-hooks"]
    assert "import-order" in [each["name"] for each in status["patches"] if each["state"] == "applied"]


def test_only_the_lines_of_a_library_that_a_patch_needs_count(on_newer):
    pytest.importorskip("diffusers")
    module, line = "diffusers.models.modeling_utils", "        dtype_orig = None\n"
    assert not on_newer("diffusers", module, line, f"        unrelated = 1\n{line}")[1]
    _, stood_down, (warning,) = on_newer(
        "diffusers", module, line, f"        torch.set_default_dtype(None)\n{line}"
    )
    assert list(stood_down) == ["diffusers-loading"] and "diffusers " in warning


def test_nothing_is_applied_on_a_newer_python(on_newer):
    status, stood_down, (warning,) = on_newer("Python")
    assert "applied" not in {each["state"] for each in status["patches"]} and "fx-hooks" in stood_down
    assert platform.python_version() in warning
    assert on_newer("Python", TORCHFIX_FX_ENABLE="untested")[1:] == ({}, [])


def test_a_module_that_only_has_a_librarys_name(python, tmp_path):
    (tmp_path / "peft.py").touch()
    python("import peft, torchfix_fx; assert 'peft' not in torchfix_fx.status()['untested']")
