"""The package's own scenarios, on the installed torch, stock beside patched."""

import pytest
import torch

from torchfix_fx.check import runner
from torchfix_fx.check.scenarios import SCENARIOS
from torchfix_fx.patch import covers, parse_version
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
    if runner.group_of(SCENARIOS[name]) == "harmless":
        assert result["stock"] == "ok", "it is meant to show what works on stock torch"


# These two only make other patches safe, or cure what shows in some builds alone.
@pytest.mark.parametrize(
    "patch",
    [each for each in PATCHES if each.name not in ("config-in-pools", "fake-device-guard")],
    ids=lambda p: p.name,
)
def test_patch_fixes_a_scenario_that_fails_on_stock_torch(patch, results):
    verdicts = {result["verdict"] for result in results.values() if result["patch"] == patch.name}
    assert verdicts, "it has no scenario"
    if not covers(patch, parse_version(str(torch.__version__))) or verdicts == {"n/a"}:
        pytest.skip("not for this torch or machine")
    assert "fixed" in verdicts
