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
from typing import Any

from torchfix_fx.check import operations
from torchfix_fx.check.harness import Task
from torchfix_fx.check.runner import environment

THREADS = 8
GRACE_SECONDS = 180


def run_apart(seconds: float, seed: int) -> dict[str, Any]:
    """Run it in a process of its own, so that a hang or a crash is a result."""
    command = [sys.executable, "-m", __name__, str(seconds), str(seed)]
    done = subprocess.run(command, env=environment(patched=True), capture_output=True, text=True, check=False)
    for line in done.stdout.splitlines():
        if line.startswith('{"operations"'):
            return dict(json.loads(line))
    what = "hung" if "Timeout (" in done.stderr else f"crashed with status {done.returncode}"
    stacks = done.stderr[max(done.stderr.find("Current thread"), done.stderr.find("Timeout ("), 0) :]
    return {"operations": 0, "faults": [f"{what}\n{stacks[:8000]}"]}


def run(seconds: float, seed: int) -> dict[str, Any]:
    table = operations.prepare()
    expected = {name: operation() for name, operation in table.items()}
    state, counts, faults = operations.global_state(), Counter[str](), list[str]()
    deadline = time.monotonic() + seconds

    def work(index: int) -> None:
        draw = random.Random(f"{seed}/{index}")
        while time.monotonic() < deadline and not faults:
            name = draw.choice(list(table))
            try:
                if (result := table[name]()) != expected[name]:
                    faults.append(f"{name} gave\n{result}\nand not\n{expected[name]}")
            except Exception:
                faults.append(f"{name} raised\n{traceback.format_exc(-12)}")
            counts[name] += 1

    interval = sys.getswitchinterval()
    sys.setswitchinterval(5e-5)
    for task in [Task(work, index) for index in range(THREADS)]:
        task.result(seconds + GRACE_SECONDS)
    sys.setswitchinterval(interval)
    faults += [
        f"{name} is now {now!r}" for name, now in operations.global_state().items() if now != state[name]
    ]
    return {"operations": counts.total(), "by_operation": dict(counts), "faults": faults}


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(sys.argv[1]) + GRACE_SECONDS, exit=True)
    print(json.dumps(run(float(sys.argv[1]), int(sys.argv[2]))), flush=True)
    os._exit(0)
