"""`torchfix-fx check`."""

from __future__ import annotations

import json
import sys
from collections import Counter
from typing import Any


def list_scenarios(scenarios: list[Any], as_json: bool) -> int:
    rows = [
        {key: getattr(each, key) for key in ("name", "group", "patch", "limit", "gpu")} for each in scenarios
    ]
    if as_json:
        print(json.dumps({"scenarios": rows}, indent=2))
        return 0
    name_width, group_width = (max(len(row[key]) for row in rows) for key in ("name", "group"))
    for row in rows:
        about = "a known limit" if row["limit"] else row["patch"] or "works on stock torch too"
        print(f"{row['name']:{name_width}}  {row['group']:{group_width}}  {about}")
    return 0


def show_scenarios(scenarios: list[Any], as_json: bool) -> int:
    from torchfix_fx.check import runner

    results, progress = [], sys.stderr if as_json else sys.stdout
    print(f"torch {runner.torch.__version__}: {len(scenarios)} scenarios", file=progress, flush=True)
    for result in runner.check(scenarios):
        results.append(result)
        line = f"[{len(results):3}/{len(scenarios)}] stock {result['stock']:5} patched {result['patched']:5}"
        line += f" {result['verdict']:13} {result['name']}"
        if result["opt_in"]:
            line += f" (with TORCHFIX_FX_ENABLE={result['patch']})"
        if result["patched"] != "ok" or result["verdict"] == runner.UNEXPLAINED:
            line += f": {result['detail']}"
        print(line, *result["log"].splitlines(), sep="\n    ", file=progress, flush=True)
    counts = Counter(result["verdict"] for result in results)
    summary = {verdict: counts[verdict] for verdict in runner.VERDICTS}
    if as_json:
        print(
            json.dumps(
                {"torch": str(runner.torch.__version__), "summary": summary, "scenarios": results}, indent=2
            )
        )
    else:
        print(", ".join(f"{count} {verdict}" for verdict, count in summary.items()))
    return int(counts[runner.FAILING] > 0)


def show_stress(seconds: float, seed: int, as_json: bool) -> int:
    from torchfix_fx.check import stress

    report = stress.run_apart(seconds, seed)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(f"{report['operations']} operations on {stress.THREADS} threads, seed {seed}")
        print("\n".join(report["faults"]) or "no error, wrong value or hang")
    return int(bool(report["faults"]))
