"""Turns each patch off in turn. One of its scenarios has to fail then, and every harmless one has to hold.

Run it with the interpreter of the torch to try. With names, it tries only those patches. A patch that is out of
this torch's range, or whose scenarios can't run here, is passed over; docs/development.md says which releases
reach them all.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from torchfix_fx.check import runner
from torchfix_fx.check.worker import FAULT, NOT_APPLICABLE
from torchfix_fx.editing.declaration import covers
from torchfix_fx.patches.catalogue import PATCHES


def problems_without(patch):
    """None if it can't be tried here."""
    own = [each for each in runner.select([patch.name]) if not each.gpu and each.group != "harmless"]
    harmless = [each for each in runner.select(["harmless"]) if not each.fresh]
    results = runner.outcomes([*own, *harmless], TORCHFIX_FX_DISABLE=patch.name)
    next(results)
    verdicts = {next(results)["result"] for _ in own}
    if verdicts <= {NOT_APPLICABLE}:
        results.close()
        return None
    problems = [] if FAULT in verdicts else ["none of its scenarios fails"]
    outcomes = zip(harmless, results, strict=True)
    return problems + [
        f"{each.name}: {found['detail']}" for each, found in outcomes if found["result"] == FAULT
    ]


def main():
    patches = [
        each
        for each in PATCHES
        if covers(each, torch.__version__) and each.name in (sys.argv[1:] or [each.name])
    ]
    failed = False
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for patch, problems in zip(patches, pool.map(problems_without, patches), strict=True):
            verdict = "can't be tried here" if problems is None else "; ".join(problems) or "ok"
            print(f"torch {torch.__version__} without {patch.name}: {verdict}", flush=True)
            failed |= bool(problems)
    sys.exit(failed)


if __name__ == "__main__":
    main()
