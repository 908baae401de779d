"""The package's own scenarios, on the installed torch, stock beside patched."""

import pytest
import torch

from torchfix_fx.check import runner
from torchfix_fx.check.scenarios import SCENARIOS
from torchfix_fx.editing.declaration import covers
from torchfix_fx.patches.catalogue import PATCHES


@pytest.fixture(scope="module")
def results():
    return {result["name"]: result for result in runner.check(runner.select([]))}


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, results):
    result = results[name]
    if result["verdict"] == "n/a":
        pytest.skip(result["detail"])
    assert result["verdict"] != "failing", result["detail"] + "\n" + result["log"]
    if SCENARIOS[name].group == "harmless":
        assert result["stock"] == "ok", "it is meant to show what works on stock torch"


# These only make other patches safe, or cure what shows in some builds alone.
HELPERS = ("config-in-pools", "fake-device-guard", "second-thread", "unseen-by-dynamo")


@pytest.mark.parametrize(
    "patch", [each for each in PATCHES if each.name not in HELPERS], ids=lambda p: p.name
)
def test_patch_fixes_a_scenario_that_fails_on_stock_torch(patch, results):
    verdicts = {results[each.name]["verdict"] for each in runner.select([patch.name])}
    if not covers(patch, torch.__version__) or verdicts == {"n/a"}:
        pytest.skip("not for this torch or machine")
    assert "fixed" in verdicts
