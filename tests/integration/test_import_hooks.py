"""The start-up hook among other importers."""

from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
on_stock_too = pytest.mark.parametrize("disable", ["1", ""], ids=["stock", "patched"])


@on_stock_too
@pytest.mark.parametrize("module", ["torch", "torch._dynamo"])
def test_find_spec_gives_a_plain_spec(python, module, disable):
    python((PROGRAMS / "plain_spec.py").read_text(), MODULE=module, TORCHFIX_FX_DISABLE=disable)


@on_stock_too
def test_delegating_finder_runs_once_for_each_module(python, disable):
    done = python((PROGRAMS / "delegating_finder.py").read_text(), TORCHFIX_FX_DISABLE=disable)
    modules = ("torch", "torch._functorch.config", "torch.distributed.launcher")
    expected = [f"{step} {module}" for step in ("asked", "loaded") for module in modules]
    assert sorted(done.stdout.splitlines()) == expected


def test_finder_in_front_does_not_leave_the_package_silently_off(python):
    done = python((PROGRAMS / "finder_in_front.py").read_text())
    assert done.stdout.split() == ["hidden"] or "torchfix-fx" in done.stderr
