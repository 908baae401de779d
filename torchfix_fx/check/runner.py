"""Runs scenarios on stock and patched torch side by side, and turns each pair of outcomes into a verdict."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from torchfix_fx.check import worker
from torchfix_fx.check.harness import Scenario
from torchfix_fx.check.scenarios import SCENARIOS
from torchfix_fx.check.worker import FAULT, NOT_APPLICABLE, OK
from torchfix_fx.editing.declaration import covers
from torchfix_fx.environment import items_of
from torchfix_fx.patches.catalogue import PATCHES
from torchfix_fx.settings import normalise

FIXED, FINE_UPSTREAM, KNOWN_LIMIT, FAILING = "fixed", "fine upstream", "known limit", "failing"
# It passes with the package, but stock torch fails for some other reason than its own.
UNEXPLAINED = "unexplained"
VERDICTS = (FIXED, FINE_UPSTREAM, KNOWN_LIMIT, FAILING, NOT_APPLICABLE, UNEXPLAINED)


def select(names: list[str]) -> list[Scenario]:
    """The scenarios with these names, or of the patches or groups with these names. No name: all."""
    chosen: dict[str, Scenario] = {} if names else dict(SCENARIOS)
    for name in names:
        matches = {key: each for key, each in SCENARIOS.items() if normalise(name) in _names_of(each)}
        if not matches:
            valid = sorted({alias for each in SCENARIOS.values() for alias in _names_of(each)})
            raise LookupError(f"no scenario, patch or group is called {name!r}. Valid: {', '.join(valid)}")
        chosen.update(matches)
    return list(chosen.values())


def _names_of(scenario: Scenario) -> set[str]:
    return {scenario.name, scenario.group, scenario.patch or scenario.name, *scenario.others}


def environment(gpu: bool = False) -> dict[str, str]:
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    env.pop("PYTHONWARNINGS", None)
    # The scenarios count on torch.compile to compile in the call.
    enabled = [each for each in items_of("TORCHFIX_FX_ENABLE") if normalise(each) != "background-compile"]
    env["TORCHFIX_FX_ENABLE"] = ",".join(enabled)
    if not gpu:
        env["CUDA_VISIBLE_DEVICES"] = ""  # A process that has touched a GPU can't fork.
    return env


def check(scenarios: list[Scenario]) -> Iterator[dict[str, Any]]:
    """Yield each scenario's result as soon as it is known."""
    for gpu in (False, True):
        batch = [each for each in scenarios if each.gpu == gpu]
        if gpu and batch and not torch.cuda.is_available():
            absent = {"result": NOT_APPLICABLE, "detail": "no GPU", "log": ""}
            yield from (_result(each, absent, absent) for each in batch)
        elif batch:
            with (
                closing(outcomes(batch, TORCHFIX_FX_DISABLE="1")) as stock,
                closing(outcomes(batch)) as patched,
            ):
                next(stock), next(patched)  # Start both, so that they run at the same time.
                yield from map(_result, batch, stock, patched)


def outcomes(batch: list[Scenario], **variables: str) -> Any:
    """Yields None once its worker has started, and then each scenario's outcome."""
    command = [sys.executable, "-m", worker.__name__, *(each.name for each in batch)]
    env = environment(batch[0].gpu) | variables
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            yield None
            lines = (line for line in process.stdout or () if line.startswith('{"result"'))
            for _ in batch:
                yield json.loads(next(lines, "null")) or {
                    "result": FAULT,
                    "detail": "its worker died",
                    "log": "",
                }
            process.wait(10)
        finally:
            process.kill()


def verdict_of(scenario: Scenario, stock: dict[str, str], patched: dict[str, str]) -> str:
    def has_the_symptom(outcome: dict[str, str]) -> bool:
        return outcome["result"] == FAULT and bool(
            scenario.symptom and re.search(scenario.symptom, outcome["detail"])
        )

    if patched["result"] == FAULT:
        return (
            KNOWN_LIMIT if scenario.limit and has_the_symptom(stock) and has_the_symptom(patched) else FAILING
        )
    if patched["result"] != OK:
        return NOT_APPLICABLE
    if stock["result"] != FAULT:
        return FINE_UPSTREAM
    return FIXED if has_the_symptom(stock) else UNEXPLAINED


def _result(scenario: Scenario, stock: dict[str, str], patched: dict[str, str]) -> dict[str, Any]:
    verdict = verdict_of(scenario, stock, patched)
    patches = [name for name in (scenario.patch, *scenario.others) if name]
    return {
        "name": scenario.name,
        "verdict": verdict,
        "patch": scenario.patch,
        "patches": patches,
        "in_range": any(covers(each, str(torch.__version__)) for each in PATCHES if each.name in patches),
        "opt_in": scenario.patch in worker.OPT_IN,
        "stock": stock["result"],
        "patched": patched["result"],
        "detail": patched["detail"] or stock["detail"],
        "log": patched["log"] if verdict == FAILING else stock["log"] if verdict == UNEXPLAINED else "",
    }
