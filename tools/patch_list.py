"""Writes docs/patches.md from the patches' declarations and docstrings."""

import inspect
import re
from pathlib import Path

import torch._dynamo  # noqa: F401  Some patches read Dynamo's modules as they load.

from torchfix_fx.engine.lifecycle import load
from torchfix_fx.patches.catalogue import PATCHES

PAGE = Path(__file__).resolve().parent.parent / "docs" / "patches.md"
INTRODUCTION = """# Patches

`python tools/patch_list.py` writes this page from the modules in `patches/`. Each heading is the name to use in
`TORCHFIX_FX_DISABLE`, `TORCHFIX_FX_ONLY` and `torchfix-fx check`; the two variables also take a subject. A patch with
no last release also applies to a torch newer than 2.16, if its fingerprints match. Nearly all need `unseen-by-dynamo`,
which is not repeated below. A patch is on unless it says "Default: off".

A **block** is a stretch of work with state of its own, such as a trace or a model's load. Its **helpers** are the
threads and pool jobs that it starts. A **dispatcher** stands in for a function that torch replaces for a while, and
gives each thread its own version. [development.md](development.md#how-state-is-kept-apart) says more.
"""


def versions(patch):
    first = patch.since or "2.5"
    if not patch.until:
        return f"{first} and later"
    last = f"2.{int(patch.until.split('.')[1]) - 1}"
    return first if first == last else f"{first} to {last}"


def section(patch):
    summary, facts, *notes = inspect.cleandoc(load(patch).__doc__).split("\n\n")
    lines = [" ".join(fact.split()) for fact in re.split(r"\n(?=\S)", facts)]
    lines.insert(2, f"Versions: torch {versions(patch)}.")
    if patch.opt_in:
        lines.insert(3, "Default: off.")
    if needs := [name for name in (*patch.requires, *patch.completed_by) if name != "unseen-by-dynamo"]:
        lines.append(f"Needs: {', '.join(needs)}.")
    bullets = "\n".join(re.sub(r"^(\w+:)", r"- **\1**", line) for line in lines)
    text = "\n\n".join([f"### {patch.name}", summary, bullets, *notes])
    return re.sub(r"(?<![\w`])([\w.]*__\w+__)", r"`\1`", text) + "\n"


def page():
    parts = [INTRODUCTION]
    for subject in sorted({patch.subject for patch in PATCHES}):
        parts += [f"## {subject}\n", *(section(patch) for patch in PATCHES if patch.subject == subject)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
