"""Compares torchfix-fx with stock torch and its workarounds, on a trainer with a thread per drafter.

Each mode has the GPUs to itself, and starts with cold compile caches. All drafters train until they are
warm, then for a timed stretch; then drafter 0 meets a new mask and recompiles while the others go on.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import torch

MODES = {
    "torchfix-fx": "the package",
    "stock-warmed": "stock torch, warmed up on one thread first, with no recompile",
    "lock": "one lock around each step",
    "processes": "one process per drafter",
    "stock": "stock torch",
    "flag-false": "is_fx_symbolic_tracing = lambda: False",
    "force-compile": "force_compile_during_fx_trace = True",
    "thread-local-flag": "a thread-local FX flag alone",
    "no-error": "error_on_nested_fx_trace = False",
}
COLUMNS = (
    "size",
    "mode",
    "outcome",
    "errors",
    "first step s",
    "tokens/s",
    "peak GiB",
    "worst pause s",
    "longest GC s",
    "tokens/s meanwhile",
)


def run(mode, size, options):
    groups = (
        [[index] for index in range(options.drafters)] if mode == "processes" else [range(options.drafters)]
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cache = options.cache or folder
        env = {
            **os.environ,
            "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor",
            "TRITON_CACHE_DIR": f"{cache}/triton",
        }
        if mode != "torchfix-fx":
            env["TORCHFIX_FX_DISABLE"] = "1"
        command = [sys.executable, Path(__file__).with_name("drafter_run.py"), mode, size, folder]
        command += ["--graphs"] * options.graphs + ["--no-recompile"] * bool(options.cache)
        command += [options.seconds, options.patience, len(groups)]
        processes = [subprocess.Popen([*map(str, command), *map(str, group)], env=env) for group in groups]
        deadline = time.monotonic() + 6 * options.patience + options.seconds
        while time.monotonic() < deadline and {each.poll() for each in processes} in ({None}, {None, 0}):
            time.sleep(0.1)
        for process in processes:
            process.kill()
        reports = [Path(folder, f"report.{group[0]}") for group in groups]
        return [json.loads(path.read_text()) for path in reports] if all(map(Path.exists, reports)) else None


def tokens_per_second(workers, start, end):
    return sum(each["tokens"] * sum(start < at <= end for at in each["steps"]) for each in workers) / (
        end - start
    )


def summarise(reports):
    if reports is None:
        return {"outcome": "crashed"}
    workers = [worker for report in reports for worker in report["workers"]]
    errors = Counter(error for worker in workers for error in worker["errors"])
    row = {
        "outcome": "finished" if all(report["finished"] for report in reports) else "hung",
        "errors": errors.total(),
        "error kinds": dict(errors),
        "peak GiB": round(sum(report["peak_bytes"] for report in reports) / 2**30, 2),
    }
    if all(worker["steps"] for worker in workers):
        row["first step s"] = round(max(w["steps"][0] - r["began"] for r in reports for w in r["workers"]), 1)
    if all(report["steady"] for report in reports):
        row["tokens/s"] = round(
            sum(tokens_per_second(report["workers"], *report["steady"]) for report in reports)
        )
    if workers[0]["recompile"] and workers[1:]:
        start, end = workers[0]["recompile"]
        gaps = [b - a for each in workers[1:] for a, b in pairwise(each["steps"]) if b > start and a < end]
        row["recompile s"] = round(end - start, 1)
        row["worst pause s"] = round(max(gaps, default=end - start), 2)
        stops = [b - a for a, b in reports[0]["collections"] if b > start and a < end]
        row["longest GC s"] = round(max(stops, default=0), 2)
        row["tokens/s meanwhile"] = round(tokens_per_second(workers[1:], start, end))
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=["small", "large"])
    parser.add_argument("--drafters", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="the length of the timed stretch")
    parser.add_argument(
        "--patience", type=float, default=45, help="seconds without a step that count as a hang"
    )
    parser.add_argument(
        "--graphs", action="store_true", help='compile each whole step with "reduce-overhead"'
    )
    parser.add_argument(
        "--cache", metavar="FOLDER", help="keep the compile caches there, and skip the recompile"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON line for each run")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("no GPU")
    if not options.json:
        print(f"torch {torch.__version__}, {torch.cuda.device_count()} GPUs, {options.drafters} drafters\n")
        print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for size in options.sizes:
        for mode in options.modes:
            row = {"size": size, "mode": mode, **summarise(run(mode, size, options))}
            line = (
                json.dumps(row)
                if options.json
                else f"| {' | '.join(str(row.get(c, '-')) for c in COLUMNS)} |"
            )
            print(line, flush=True)


if __name__ == "__main__":
    main()
