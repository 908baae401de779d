"""Runs a scenario for each patch while watched. It fails if its TORCHFIX_FX_ONLY line would leave that patch out."""

import dataclasses
import logging

import torchfix_fx
from torchfix_fx.check import runner, worker
from torchfix_fx.check.scenarios import SCENARIOS
from torchfix_fx.editing.declaration import Matters
from torchfix_fx.engine import lifecycle, selection


def watched(scenario):
    def run():
        torchfix_fx.watch()
        scenario.run()
        report = torchfix_fx.report()
        assert not report["failed_patches"], report["failed_patches"]
        counted = selection.with_needs(report["overlaps"], lifecycle.patches)
        assert scenario.patch in counted, f"{scenario.patch} was not counted"

    return dataclasses.replace(scenario, run=run)


def can_be_counted(scenario):
    if scenario.patch is None or scenario.fresh or scenario.limit:
        return False
    if scenario.patch in ("fork-child", "late-imports", "late-pools"):  # Those are in a child's report.
        return False
    is_on = lifecycle.states[scenario.patch].name in ("applied", "waiting")
    return is_on and lifecycle.patches[scenario.patch].matters is not Matters.ONLY_TO_OTHERS


logging.getLogger("torchfix_fx").setLevel(logging.ERROR)
first_of_each = {each.patch: each for each in reversed(runner.select([])) if can_be_counted(each)}
SCENARIOS.update({each.name: watched(each) for each in first_of_each.values()})
worker.main([each.name for each in first_of_each.values()])
