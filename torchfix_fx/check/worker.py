"""The process in which scenarios run. It prints one JSON line for each name on its command line.

Whether torch is stock or patched is up to the environment that it is started with.
"""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

import torchfix_fx
from torchfix_fx.check.harness import NotApplicable, Scenario, expect
from torchfix_fx.check.scenarios import SCENARIOS
from torchfix_fx.environment import items_of
from torchfix_fx.isolation import lock_order
from torchfix_fx.patches.catalogue import PATCHES

OK, FAULT, NOT_APPLICABLE = "ok", "fault", "n/a"
FORKED_SECONDS, FRESH_SECONDS = 100.0, 400.0  # Until a scenario counts as hung.
OPT_IN = [patch.name for patch in PATCHES if patch.opt_in]


def run_here(scenario: Scenario, report: Path) -> None:
    """Run one scenario, write its outcome, and end the process: it may have threads that never will."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(FRESH_SECONDS if scenario.fresh else FORKED_SECONDS, exit=True)
    violations = list[str]()
    try:
        if scenario.patch and scenario.patch in OPT_IN:
            torchfix_fx.revert()
            os.environ["TORCHFIX_FX_ENABLE"] = ",".join([*items_of("TORCHFIX_FX_ENABLE"), scenario.patch])
            torchfix_fx.apply()
        lock_order.on_violation.append(violations.append)
        scenario.run()
        expect(not violations, f"locks out of order: {violations}")
        outcome = [OK, ""]
    except NotApplicable as reason:
        outcome = [NOT_APPLICABLE, str(reason)]
    except BaseException as error:
        traceback.print_exc()
        message = " ".join(str(error).split()) or f"in {traceback.extract_tb(error.__traceback__)[-1].name}"
        outcome = [FAULT, f"{type(error).__name__}: {message[:200]}"]
    partial = report.with_suffix(".partial")  # A thread that is still running can crash the process here.
    partial.write_text(json.dumps(outcome))
    partial.rename(report)
    sys.stderr.flush()
    os._exit(0)


def run_apart(scenario: Scenario, folder: Path, warm_up: Callable[[], None]) -> dict[str, str]:
    report, log = folder / f"{scenario.name}.json", folder / f"{scenario.name}.log"
    with log.open("w") as output:
        if scenario.fresh or sys.platform != "linux":
            command = [sys.executable, "-m", __spec__.name, "--here", scenario.name, str(report)]
            code = subprocess.run(command, stdout=output, stderr=output, check=False).returncode
        else:
            warm_up()
            if (child := os.fork()) == 0:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                run_here(scenario, report)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    text = log.read_text(errors="replace")
    if report.exists():
        result, detail = json.loads(report.read_text())
    elif "Timeout (" in text:
        result, detail = FAULT, "hung"
    else:
        result, detail = FAULT, f"crashed with {signal.Signals(-code).name if code < 0 else f'status {code}'}"
    return {"result": result, "detail": detail, "log": text[-6000:] if result == FAULT else ""}


def main(arguments: list[str]) -> None:
    if arguments[0] == "--here":
        run_here(SCENARIOS[arguments[1]], Path(arguments[2]))
    warmed: list[bool] = []

    def warm_up() -> None:
        if not warmed:
            warmed.append(True)
            torch.compile(lambda x: x.neg(), backend="aot_eager")(torch.ones(1))
            torch.export.export(torch.nn.Tanh(), (torch.ones(1),), strict=False)

    with tempfile.TemporaryDirectory(prefix="torchfix-fx-") as folder:
        for name in arguments:
            print(json.dumps(run_apart(SCENARIOS[name], Path(folder), warm_up)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
