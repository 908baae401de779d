"""The torchfix-fx command."""

from __future__ import annotations

import argparse
import importlib.util
import json
import subprocess
import sys
from collections import Counter
from typing import Any

import torchfix_fx
from torchfix_fx import hook

# What a program goes on to import. Until then, the patches for these modules only wait.
_LATER_IMPORTS = (
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch._inductor.cudagraph_trees",
    "torch._dynamo.functional_export",
    "torch.export._trace",
    "torch._export.serde.serialize",
)
_ASK_ABOUT_HOOK = (
    "import sys; print(any(getattr(f, '__module__', '') == 'torchfix_fx.hook' for f in sys.meta_path))"
)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchfix-fx", description=torchfix_fx.__doc__)
    parser.add_argument("--version", action="version", version=torchfix_fx.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    status = commands.add_parser("status", help="show the versions, the start-up hook and each patch's state")
    check = commands.add_parser("check", help="run the scenarios on this torch, stock beside patched")
    check.add_argument(
        "names", nargs="*", metavar="NAME", help="a scenario, a patch or a group; default: all"
    )
    check.add_argument("--stress", type=_seconds, metavar="SECONDS", help="run the stress test instead")
    check.add_argument("--seed", type=int, default=0, help="the stress test's seed (default: 0)")
    for command in (status, check):
        command.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    if options.command == "status":
        return _status(options.json)
    if options.stress and options.names:
        check.error("--stress takes no scenario names")
    if options.stress:
        return _stress(options.stress, options.seed, options.json)
    from torchfix_fx.check import runner

    try:
        scenarios = runner.select(options.names)
    except LookupError as error:
        check.error(str(error))
    return _check(scenarios, options.json)


def _seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError("must be a positive number of seconds")
    return float(text)


def _status(as_json: bool) -> int:
    for module in _LATER_IMPORTS:
        if importlib.util.find_spec(module):
            importlib.import_module(module)
    answer = subprocess.run(
        [sys.executable, "-c", _ASK_ABOUT_HOOK], capture_output=True, text=True, timeout=120
    )
    report = {**torchfix_fx.status(), "hook_fires": answer.stdout.split()[-1:] == ["True"]}
    if as_json:
        print(json.dumps(report, indent=2))
        return 0
    print(f"torchfix-fx {report['version']}, torch {report['torch']}, Python {report['python']}")
    if report["hook_fires"]:
        print("start-up hook: fires")
    elif hook.switched_off():
        print("start-up hook: turned off by TORCHFIX_FX_DISABLE")
    else:
        print(
            "start-up hook: does NOT fire. Reinstall the package, or add `import torchfix_fx` to your program."
        )
    width = max(len(patch["name"]) for patch in report["patches"])
    for patch in report["patches"]:
        print(f"  {patch['name']:{width}}  {patch['state']:10}  {patch['reason']}")
    return 0


def _check(scenarios: list[Any], as_json: bool) -> int:
    from torchfix_fx.check import runner

    results, progress = [], sys.stderr if as_json else sys.stdout
    print(f"torch {runner.torch.__version__}: {len(scenarios)} scenarios", file=progress, flush=True)
    for result in runner.check(scenarios):
        results.append(result)
        line = f"[{len(results):3}/{len(scenarios)}] stock {result['stock']:5} patched {result['patched']:5}"
        line += f" {result['verdict']:13} {result['name']}"
        if result["opt_in"]:
            line += f" (with TORCHFIX_FX_ENABLE={result['patch']})"
        if result["patched"] != "ok":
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


def _stress(seconds: float, seed: int, as_json: bool) -> int:
    from torchfix_fx.check import stress

    report = stress.run_apart(seconds, seed)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(f"{report['operations']} operations on {stress.THREADS} threads, seed {seed}")
        print("\n".join(report["faults"]) or "no error, wrong value or hang")
    return int(bool(report["faults"]))
