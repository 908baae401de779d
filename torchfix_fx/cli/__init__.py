"""The torchfix-fx command."""

from __future__ import annotations

import argparse

import torchfix_fx
from torchfix_fx.cli import checking, running, showing


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchfix-fx", description=torchfix_fx.__doc__)
    parser.add_argument("--version", action="version", version=torchfix_fx.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    status = commands.add_parser("status", help="show the versions, the start-up hook and each patch's state")
    status.add_argument("--edits", action="store_true", help="also list every object that is changed")
    status.add_argument(
        "--strict",
        action="store_true",
        help="exit 1 if the hook doesn't fire, all is off, a patch stood down or a setting has an unknown name",
    )
    status.add_argument(
        "--diff",
        nargs="*",
        metavar="PATCH",
        help="show each recompiled function beside torch's; default: all",
    )
    check = commands.add_parser("check", help="run the scenarios on this torch, stock beside patched")
    check.add_argument(
        "names", nargs="*", metavar="NAME", help="a scenario, a patch or a group; default: all"
    )
    check.add_argument("--stress", type=_seconds, metavar="SECONDS", help="run the stress test instead")
    check.add_argument("--seed", type=int, default=0, help="the stress test's seed (default: 0)")
    for command in (status, check):
        command.add_argument("--json", action="store_true", help="print JSON")
    run = commands.add_parser("run", help="run a program, and tell what its threads did to each other")
    run.add_argument("--json", metavar="FILE", help="write the report there")
    run.add_argument("--trace", metavar="FILE", help="write a timeline there, for Perfetto")
    run.add_argument("--stock", action="store_true", help="watch with the fixes off")
    run.add_argument(
        "--stall", type=_seconds, metavar="SECONDS", help="print all stacks after so long without progress"
    )
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")

    options = parser.parse_args(arguments)
    if options.command == "status":
        try:
            return showing.show_status(options.json, options.edits, options.strict, options.diff)
        except showing.UnknownPatch as error:
            status.error(str(error))
    if options.command == "run":
        return run.error(running.run(options))
    if options.stress and options.names:
        check.error("--stress takes no scenario names")
    if options.stress:
        return checking.show_stress(options.stress, options.seed, options.json)
    from torchfix_fx.check import runner

    try:
        scenarios = runner.select(options.names)
    except LookupError as error:
        check.error(str(error))
    return checking.show_scenarios(scenarios, options.json)


def _seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError("must be a positive number of seconds")
    return float(text)
