"""The package's own scenarios, on the installed torch, stock beside patched."""

import pytest
import torch

from torchfix_fx.check import runner
from torchfix_fx.check.harness import Scenario
from torchfix_fx.check.scenarios import SCENARIOS
from torchfix_fx.editing.declaration import covers
from torchfix_fx.patches.catalogue import PATCHES


@pytest.fixture(scope="module")
def results():
    found = {result["name"]: result for result in runner.check(runner.select([]))}
    # A race that isn't forced now and then breaks stock torch in a rare way. A wrong symptom is wrong twice.
    if again := [SCENARIOS[name] for name, result in found.items() if result["verdict"] == "unexplained"]:
        found.update({result["name"]: result for result in runner.check(again)})
    return found


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, results):
    result = results[name]
    if result["verdict"] == "n/a":
        pytest.skip(result["detail"])
    assert result["verdict"] not in ("failing", "unexplained"), result["detail"] + "\n" + result["log"]
    if SCENARIOS[name].group == "harmless":
        assert result["stock"] == "ok", "it is meant to show what works on stock torch"


@pytest.mark.parametrize(
    ("limit", "stock", "patched", "verdict"),
    [
        (False, "the symptom", "", "fixed"),
        (False, "a typo", "", "unexplained"),
        (True, "the symptom", "the symptom", "known limit"),
        (True, "the symptom", "a typo", "failing"),
        (True, "a typo", "a typo", "failing"),
    ],
)
def test_only_the_expected_symptom_counts(limit, stock, patched, verdict):
    scenario = Scenario("name", bool, None, limit, fresh=False, gpu=False, symptom="the symptom")
    outcomes = [{"result": "fault" if detail else "ok", "detail": detail} for detail in (stock, patched)]
    assert runner.verdict_of(scenario, *outcomes) == verdict


# These only make other patches safe, or cure what shows in some builds alone.
SUPPORTING = (
    *("config-in-dynamo", "config-in-export", "config-in-pools", "helpers", "helpers-in-thread-pool"),
    *("fake-device-guard", "mock-patch", "second-thread", "streams-in-inductor", "unseen-by-dynamo"),
    *("background-backward", "background-flex", "checked-compiles", "python-rewinds"),
)


@pytest.mark.parametrize(
    "patch", [each for each in PATCHES if each.name not in SUPPORTING], ids=lambda p: p.name
)
def test_patch_fixes_a_scenario_that_fails_on_stock_torch(patch, results):
    verdicts = {results[each.name]["verdict"] for each in runner.select([patch.name])}
    if not covers(patch, torch.__version__) or verdicts == {"n/a"}:
        pytest.skip("not for this torch or machine")
    assert "fixed" in verdicts
