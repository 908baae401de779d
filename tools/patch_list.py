"""Writes docs/patches.md from the patches' declarations and docstrings."""

import re
from importlib import import_module
from pathlib import Path

from torchfix_fx.patches import PATCHES

PAGE = Path(__file__).resolve().parent.parent / "docs" / "patches.md"
INTRODUCTION = """# Patches

`python tools/patch_list.py` writes this page from the modules in `patches/`. Each heading is the name to use in
`TORCHFIX_FX_DISABLE` and `torchfix-fx check`. A patch with no last release also applies to a torch newer
than 2.16, if its probe passes.
"""


def section(patch):
    summary, facts, *notes = import_module(patch.apply.__module__).__doc__.strip().split("\n\n")
    last = f"to 2.{int(patch.until.split('.')[1]) - 1}" if patch.until else "and later"
    lines = [" ".join(fact.split()) for fact in re.split(r"\n(?=\S)", facts)]
    lines.insert(2, f"Versions: torch {patch.since or '2.5'} {last}.")
    lines += [f"Requires: {', '.join(patch.requires)}."] * bool(patch.requires)
    bullets = "\n".join(re.sub(r"^(\w+:)", r"- **\1**", line) for line in lines)
    text = "\n\n".join([f"## {patch.name}", summary, bullets, *notes])
    return re.sub(r"(?<![\w`])([\w.]*__\w+__)", r"`\1`", text) + "\n"


def page():
    return "\n".join([INTRODUCTION, *map(section, PATCHES)])


if __name__ == "__main__":
    PAGE.write_text(page())
