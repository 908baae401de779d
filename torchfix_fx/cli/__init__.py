"""The torchfix-fx command."""

from __future__ import annotations

import argparse
import re

import torchfix_fx
from torchfix_fx.cli import checking, showing
from torchfix_fx.recording.kinds import KINDS
from torchfix_fx.settings import normalise

_UNITS = {
    "ms": 0.001,
    "": 1,
    "s": 1,
    "sec": 1,
    "second": 1,
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
}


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
    check.add_argument("--list", action="store_true", help="list the scenarios, and run none")
    run = commands.add_parser("run", help="run a program, and tell what the threads of its processes did")
    run.add_argument("--json", metavar="FILE", help="write the report there; - is stdout, {pid} each process")
    run.add_argument("--trace", metavar="FILE", help="write a timeline there, for Perfetto")
    run.add_argument("--stock", action="store_true", help="watch with the fixes off, which hides most races")
    run.add_argument(
        "--stall",
        type=_seconds,
        metavar="TIME",
        help="print all stacks once a compile, or a wait for one or for a patch's lock, stands still that long",
    )
    run.add_argument(
        "--fail-on",
        type=_kinds,
        action="extend",
        default=[],
        metavar="GROUP_OR_KIND,...",
        help="exit 1 after such a finding, if the program exits 0; for example error,race,fallback",
    )
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    run.add_argument(
        "script", nargs=argparse.REMAINDER, help="a script or a command to run, and its arguments"
    )

    options = parser.parse_args(arguments)
    if options.command == "status":
        try:
            return showing.show_status(options.json, options.edits, options.strict, options.diff)
        except showing.UnknownPatch as error:
            status.error(str(error))
    if options.command == "run":
        from torchfix_fx.cli import running

        try:
            return running.run(options)
        except running.CannotStart as error:
            run.error(str(error))
    if options.stress and (options.names or options.list):
        check.error("--stress takes no scenario names, and no --list")
    if options.stress:
        return checking.show_stress(options.stress, options.seed, options.json)
    from torchfix_fx.check import runner

    try:
        scenarios = runner.select(options.names)
    except LookupError as error:
        check.error(str(error))
    return (checking.list_scenarios if options.list else checking.show_scenarios)(scenarios, options.json)


def _seconds(text: str) -> float:
    """From 10, 10s, 500ms, 2 min or 1h."""
    parts = re.fullmatch(r"([+\d.]+(?:e-?\d+)?) *([a-z]*)", text.strip().lower())
    unit = parts and (_UNITS.get(parts[2]) or _UNITS.get(parts[2].removesuffix("s")))
    if not parts or not unit or not 0 < float(parts[1]) * unit < 1e6:
        raise argparse.ArgumentTypeError("must be a positive number of seconds, or a time such as 10s or 2m")
    return float(parts[1]) * unit


def _kinds(text: str) -> list[str]:
    """The kinds of finding that a comma list of groups and kinds stands for."""
    meanings = {kind: [kind] for kind in KINDS}
    for kind, facts in KINDS.items():
        meanings.setdefault(facts.group, []).append(kind)
    kinds = []
    for name in [normalise(each) for each in text.split(",") if each.strip()] or [""]:
        if not (found := meanings.get(name) or meanings.get(name.removesuffix("s"))):
            raise argparse.ArgumentTypeError(
                f"no group or kind is called {name!r}. Valid: {', '.join(meanings)}"
            )
        kinds += found
    return kinds
