"""`torchfix-fx run`. It becomes the interpreter that runs the program, so nothing about the program changes."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys

from torchfix_fx import hook
from torchfix_fx.cli.showing import hook_fires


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
    for path in filter(None, files.values()):
        try:
            open(path, "a").close()
        except OSError as error:
            return f"can't write {path}: {error.strerror}"
    variables = {**os.environ, hook.RUN_REQUEST: json.dumps({**files, "stall": options.stall})}
    if options.stock:
        variables["TORCHFIX_FX_DISABLE"] = "1"
    os.execve(sys.executable, [sys.executable, *(["-m"] if is_module else ["--"]), *program], variables)


def _module_exists(name: str) -> bool:
    """Only its top package is looked for, since finding the rest would run that."""
    sys.path.insert(0, os.getcwd())
    return (
        name.partition(".")[0].isidentifier() and importlib.util.find_spec(name.partition(".")[0]) is not None
    )
