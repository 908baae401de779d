"""`torchfix-fx run`. It becomes the interpreter that runs the program, so nothing about the program changes."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path

from torchfix_fx import environment
from torchfix_fx.cli.showing import hook_fires
from torchfix_fx.recording.outputs import may_overwrite


def run(options: argparse.Namespace) -> str:
    """Returns only if the program can't be started, with the reason."""
    is_module = options.module is not None
    program = [*options.module, *options.script] if is_module else options.script
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        return "name a script, or -m and a module"
    if not (_module_exists(program[0]) if is_module else os.path.exists(program[0])):
        return f"there is no {'module' if is_module else 'script'} {program[0]!r}"
    if not hook_fires(TORCHFIX_FX_DISABLE="0"):
        return "the start-up hook doesn't fire. Reinstall the package, or call torchfix_fx.watch() in the program"
    files = {
        name: path and os.path.abspath(path)
        for name, path in (("json", options.json), ("trace", options.trace))
    }
    paths = [Path(path) for path in files.values() if path]
    try:
        if refused := [path for path in paths if not may_overwrite(path)]:
            return f"won't overwrite {refused[0]}, which is not a report or a timeline. Name a file for the output"
        for path in paths:
            path.open("a").close()
    except OSError as error:
        return f"can't write {error.filename}: {error.strerror}"
    variables = {**os.environ, environment.RUN_REQUEST: json.dumps({**files, "stall": options.stall})}
    if options.stock:
        variables["TORCHFIX_FX_DISABLE"] = "1"
    os.execve(sys.executable, [sys.executable, *(["-m"] if is_module else ["--"]), *program], variables)


def _module_exists(name: str) -> bool:
    """Only its top package is looked for, since finding the rest would run that."""
    sys.path.insert(0, os.getcwd())
    return (
        name.partition(".")[0].isidentifier() and importlib.util.find_spec(name.partition(".")[0]) is not None
    )
