"""`torchfix-fx status`."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

import torchfix_fx
from torchfix_fx.settings import guarded_getters, normalise

ATTENTION = "needs attention"
_ASK_ABOUT_HOOK = (
    "import sys; print(any(getattr(f, '__module__', '') == 'torchfix_fx.hook' for f in sys.meta_path))"
)


def hook_fires(**variables: str) -> bool:
    command, environment = [sys.executable, "-c", _ASK_ABOUT_HOOK], {**os.environ, **variables}
    answer = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    return answer.stdout.split()[-1:] == ["True"]


class UnknownPatch(Exception):
    pass


def show_status(as_json: bool, with_edits: bool, strict: bool, diff_of: list[str] | None) -> int:
    from torchfix_fx.engine import diffs, status

    to_diff = None if diff_of is None else _patches_named(diff_of)
    _import_what_patches_wait_for(other_libraries=with_edits or strict or to_diff is not None)
    report = {**torchfix_fx.status(), "hook_fires": hook_fires()}
    for row in report["patches"]:
        row["purpose"] = _purpose_of(row["name"])
    if with_edits:
        report.update(edits=status.edits(), effects=status.effects())
    if to_diff is not None:
        report["diffs"] = diffs.of(to_diff)
    print(json.dumps(report, indent=2) if as_json else _text(report))
    return int(strict and bool(_problems(report)))


def _purpose_of(name: str) -> str:
    """The first paragraph of its description."""
    from torchfix_fx.engine import lifecycle

    with suppress(Exception):  # Then it stands down, and its reason says why.
        return " ".join((lifecycle.load(lifecycle.patches[name]).__doc__ or "").partition("\n\n")[0].split())
    return ""


def _patches_named(names: list[str]) -> set[str]:
    """A subject stands for its patches, and no name for all."""
    rows, names = (
        torchfix_fx.status()["patches"],
        [each for name in names for each in name.split(",") if each],
    )
    found = {
        name: {
            row["name"]
            for row in rows
            if normalise(name) in (row["name"], row["subject"]) or name == row["name"]
        }
        for name in names
    }
    if unknown := [name for name in names if not found[name]]:
        raise UnknownPatch(
            f"no patch is called {unknown[0]!r}. Valid: {', '.join(row['name'] for row in rows)}"
        )
    return set().union(*found.values()) or {row["name"] for row in rows}


def _import_what_patches_wait_for(other_libraries: bool) -> None:
    from torchfix_fx.engine import lifecycle

    if guarded_getters():
        sys.path.append("")  # A guard's module may be the program's own, in the current folder.
    for each in torchfix_fx.status()["patches"]:
        patch = lifecycle.patches[each["name"]]
        if each["state"] == "waiting" and (other_libraries or patch.subject != "libraries"):
            try:
                importlib.import_module(patch.after)
            except ImportError:  # It isn't installed, so its patch goes on waiting.
                pass
            except Exception as error:
                print(f"torchfix-fx: importing {patch.after} raised {error!r}", file=sys.stderr)
    importlib.import_module("torch._inductor.compile_fx")  # It brings the rest of Inductor.


def _problems(report: dict[str, Any]) -> list[str]:
    if not report["enabled"]:
        return ["it is turned off"]
    problems = [] if report["hook_fires"] else ["the start-up hook doesn't fire"]
    for state in ("stood-down", "failed"):
        if names := [each["name"] for each in report["patches"] if each["state"] == state]:
            which = ", ".join(names) if len(names) <= 3 else f"{len(names)} patches"
            problems.append(f"{which} {state.replace('-', ' ')}")
    ignored = report["ignored_settings"].items()
    return problems + [f"{variable} has unknown {', '.join(names)}" for variable, names in ignored]


def _text(report: dict[str, Any]) -> str:
    rows = [{**each, "state": "not-covered"} if each["uncovered"] else each for each in report["patches"]]
    counts = ", ".join(
        f"{count} {state}" for state, count in Counter(row["state"] for row in rows).most_common()
    )
    verdict = "; ".join(_problems(report)) or "active"
    lines = [
        f"torchfix-fx {report['version']}, torch {report['torch']}, Python {report['python']}: {verdict} ({counts})"
    ]
    if report["hook_fires"]:
        lines.append("start-up hook: fires")
    elif not report["enabled"]:
        lines.append("start-up hook: turned off by TORCHFIX_FX_DISABLE")
    else:
        lines.append(
            "start-up hook: does NOT fire. Reinstall the package, or add `import torchfix_fx` to your program."
        )
    if report["gil"] == "re-enabled":
        lines.append(
            "GIL: on again in this free-threaded Python, as after importing Triton. PYTHON_GIL=0 keeps it off."
        )
    lines += [f"untested: {package} {version}" for package, version in report["untested"].items()]
    if report.get("diffs") == []:
        lines.append("no function is recompiled for these patches; --edits lists their other changes")
    if "diffs" in report and "edits" not in report:
        return "\n".join([*lines, *map(_diff_text, report["diffs"])])
    width = max(len(row["name"]) for row in rows)
    for heading in sorted(set(map(_heading_of, rows)), key=lambda each: (each != ATTENTION, each)):
        lines.append(heading)
        for row in (row for row in rows if _heading_of(row) == heading):
            reason = "" if row["reason"] == "its probe passed" else f"({row['reason']})"
            about = " ".join(filter(None, (reason, row["purpose"])))
            lines.append(f"  {row['name']:{width}}  {row['state']:11}  {about}")
            lines += _changes_by(row["name"], report)
    if own_effects := _changes_by("(package)", report):
        lines += ["the package itself", *own_effects]
    return "\n".join([*lines, *map(_diff_text, report.get("diffs", ()))])


def _heading_of(row: dict[str, Any]) -> str:
    return ATTENTION if row["state"] in ("stood-down", "failed", "not-covered") else row["subject"]


def _diff_text(function: dict[str, Any]) -> str:
    hooks = [
        f"# {each['name']}: {each['object']} of {each['patch']}, at {each['file']}:{each['line']}"
        for each in function["hooks"]
    ]
    return "\n".join(["", f"# {function['target']}", *hooks, function["diff"]])


def _changes_by(patch: str, report: dict[str, Any]) -> list[str]:
    edits = [(each["how"], each["target"]) for each in report.get("edits", ()) if each["patch"] == patch]
    effects = [("effect", each["effect"]) for each in report.get("effects", ()) if each["patch"] == patch]
    return [f"      {how:13}  {what}" for how, what in edits + effects]
