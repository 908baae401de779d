"""The stress test: threads draw random operations, and each result has to equal its serial result."""

from __future__ import annotations

import faulthandler
import json
import os
import random
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import torchfix_fx
from torchfix_fx.check import global_state, operations
from torchfix_fx.check.harness import Task
from torchfix_fx.check.runner import environment
from torchfix_fx.isolation import lock_order

THREADS = 8
START_SECONDS, GRACE_SECONDS = 600, 180  # For the first uses, and for the last operations to end.
_RAISED = object()


def run_apart(seconds: float, seed: int) -> dict[str, Any]:
    """Run it in a process of its own, so that a hang or a crash is a result."""
    command = [sys.executable, "-m", __name__, str(seconds), str(seed)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)
    for line in done.stdout.splitlines():
        if line.startswith('{"operations"'):
            return dict(json.loads(line))
    what = "hung" if "Timeout (" in done.stderr else f"crashed with status {done.returncode}"
    stacks = done.stderr[max(done.stderr.find("Current thread"), done.stderr.find("Timeout ("), 0) :]
    return {"operations": 0, "first_uses": 0, "faults": [f"{what}\n{stacks[:60000]}"]}


def run(seconds: float, seed: int) -> dict[str, Any]:
    table, drawn, faults = operations.prepare(), list[str](), list[str]()
    results: dict[str, object] = {}
    lock_order.on_violation.append(
        lambda what: faults.append(f"{what}\n{''.join(traceback.format_stack(limit=20))}")
    )

    def attempt(name: str) -> object:
        drawn.append(name)
        try:
            return table[name].run()
        except Exception:
            faults.append(f"{name} raised\n{traceback.format_exc(-12)}")
            return _RAISED

    def compare(name: str, result: object) -> None:
        if result is not _RAISED and result != expected[name]:
            faults.append(f"{name} gave\n{result}\nand not\n{expected[name]}")

    def first_uses(index: int) -> None:
        for name in random.Random(seed).sample(list(table), len(table))[index::THREADS]:
            results[name] = attempt(name)

    def draws(index: int) -> None:
        draw, weights = random.Random(f"{seed}/{index}"), [each.weight for each in table.values()]
        while time.monotonic() < deadline and not faults:
            (name,) = draw.choices(list(table), weights)
            compare(name, attempt(name))

    # Threads go first, since the serial pass fills the tables that torch builds at first use.
    _on_threads(first_uses, faults)
    if not faults:
        expected = {name: operation.run() for name, operation in table.items()}
        for name, result in results.items():
            compare(name, result)
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True)
        torchfix_fx.wait_for_compiles()
        before, deadline = global_state.snapshot(), time.monotonic() + seconds
        _on_threads(draws, faults)
    if not faults:
        torchfix_fx.wait_for_compiles()
        after = global_state.snapshot()
        faults += [
            f"{name} is now {now!r}, not {before[name]!r}"
            for name, now in after.items()
            if now != before[name]
        ]
    counts = {"operations": len(drawn), "first_uses": len(results), "by_operation": dict(Counter(drawn))}
    return {**counts, "faults": list(faults)}


def _on_threads(work: Callable[[int], None], faults: list[str]) -> None:
    """Return at the first fault, which may leave other threads hung. The watchdog ends any other hang."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(5e-5)
    for task in [Task(work, index) for index in range(THREADS)]:
        while task.thread.is_alive() and not faults:
            task.thread.join(0.2)
        if not faults:
            task.result(0)
    sys.setswitchinterval(interval)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(START_SECONDS, exit=True)
    print(json.dumps(run(float(sys.argv[1]), int(sys.argv[2]))), flush=True)
    os._exit(0)
