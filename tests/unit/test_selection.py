import inspect
import sys

import pytest
import torch._dynamo  # noqa: F401

from torchfix_fx.engine import lifecycle, selection
from torchfix_fx.isolation import gil
from torchfix_fx.patches.catalogue import GROUPS, PATCHES


@pytest.fixture
def wanted(monkeypatch):
    def select(version="2.11.0", **variables):
        for name in ("DISABLE", "ENABLE", "ONLY"):
            monkeypatch.setenv(f"TORCHFIX_FX_{name}", variables.get(name, ""))
        states = selection.select(selection.known_patches(), version)
        return {name for name, state in states.items() if state.name == selection.WAITING}

    return select


def test_only_brings_in_what_is_needed(wanted):
    assert wanted(ONLY="FX_Tracing_Flag") == {"fx-tracing-flag", "autograd-thread", "unseen-by-dynamo"}
    assert {"config-patch", "config-in-pools"} <= wanted(ONLY="config-patch") & wanted(ONLY="config-in-pools")
    assert {"fx-hooks", "transformers-flex-cache"} < wanted(ONLY="core") < wanted()


def test_subjects_leave_opt_in_patches_out(wanted):
    assert "compile-once" in wanted(ONLY="dynamo") and "random-streams" not in wanted(ONLY="dynamo")
    assert "random-streams" in wanted(ONLY="core", ENABLE="random-streams")
    assert wanted() - wanted(DISABLE="cuda") == {
        "cuda-captures",
        "cuda-graphs",
        "cuda-graphs-warning",
        "fake-device-guard",
    }


def test_a_subject_turns_its_opt_in_patches_off(wanted):
    assert "thread-streams" not in wanted(ENABLE="thread-streams", DISABLE="streams")
    assert "peft-adapters" not in wanted(ENABLE="shared-models", DISABLE="libraries")


def test_a_group_turns_its_opt_in_patches_on_together(wanted):
    members = set(GROUPS["shared-models"])
    assert wanted(ENABLE="Shared_Models") - wanted() == members | {"checked-compiles"}
    assert wanted(ENABLE="shared-models", DISABLE="peft-adapters") & members == members - {"peft-adapters"}
    assert members < wanted(ONLY="shared-models") and not members & wanted(ONLY="libraries")


def test_disable_outranks_only(wanted):
    assert "fx-hooks" not in wanted(ONLY="core", DISABLE="fx-hooks")


def test_only_none_applies_nothing(wanted, caplog):
    assert not wanted(ONLY=" None ") and wanted(ONLY="0") == wanted() and not caplog.messages


def test_an_unknown_name_gets_one_warning(wanted, caplog):
    assert wanted(ONLY="core,nonsense") == wanted(ONLY="core")
    (message,) = caplog.messages
    assert "nonsense" in message and "core" in message


def test_a_fault_that_is_not_covered_says_so():
    patch = selection.known_patches()["cuda-graphs"]
    assert "has the fault" in selection.out_of_range(patch, "2.13.0").reason
    assert not selection.is_uncovered(patch, "2.11.0")


@pytest.mark.parametrize(
    ("name", "has_fault"),
    [("source-parsing", (3, 11) <= sys.version_info < (3, 11, 8)), ("frame-evaluator", not gil.is_on())],
)
def test_a_patch_for_other_pythons_is_not_needed(name, has_fault):
    assert lifecycle.state_of(name).name == ("applied" if has_fault else "not-needed")


def test_each_patch_comes_after_those_that_it_requires():
    names = [patch.name for patch in PATCHES]
    for index, patch in enumerate(PATCHES):
        assert set(patch.requires) <= set(names[:index]) and set(patch.completed_by) <= set(names)


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_each_patch_reads_the_same_way(patch):
    module = lifecycle.load(patch)
    assert all(
        f"\n{word}: " in inspect.cleandoc(module.__doc__)
        for word in ("Symptom", "Cause", "Upstream", "Remove")
    )
    assert module.TARGETS and callable(module.apply)
