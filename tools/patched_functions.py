"""Prints, as JSON, the functions that each patch edits or has as a target in this environment.

tools/fingerprints.py runs it, with the package switched off.
"""

import ast
import importlib
import importlib.util
import json
import sys

import torch._inductor.compile_fx

from torchfix_fx.editing import Edits, fingerprint
from torchfix_fx.editing.declaration import covers, parse_version
from torchfix_fx.editing.probe import probe
from torchfix_fx.engine import lifecycle, untested
from torchfix_fx.errors import StandDown
from torchfix_fx.patches.catalogue import PATCHES
from torchfix_fx.patches.fingerprints import TESTED
from torchfix_fx.recording.catalogue import WATCHERS

VERSION = str(torch.__version__)


def collect(patch, found):
    importlib.import_module(patch.after)
    code, package = lifecycle.load(patch), untested.package_of(patch)

    def note(function):
        if fingerprint.is_from(package, function):
            essence = fingerprint.essence_of(function, getattr(code, "ONLY_LINES_WITH", {}))
            found.add((fingerprint.name_of(function), fingerprint.digest(essence), ast.unparse(essence)))

    for target in code.TARGETS:
        if covers(target, VERSION):
            importlib.import_module(target.module)
    edits = Edits(check=note)
    try:
        for value in probe(code.TARGETS, VERSION):
            edits.relies_on(value)
        code.apply(edits)
    finally:
        edits.undo()


def read():
    functions, stood_down = {}, {}
    for patch in (*PATCHES, *WATCHERS):
        if covers(patch, VERSION) and importlib.util.find_spec(untested.package_of(patch)):
            try:
                collect(patch, found := set())
            except (StandDown, ImportError, AttributeError) as error:
                stood_down[patch.name] = str(error)
            functions[patch.name] = sorted(found)
    versions = {
        name: "{}.{}".format(*parse_version(untested.version_of(name))[0])
        for name in TESTED
        if name in sys.modules
    }
    return {"versions": versions, "functions": functions, "stood_down": stood_down}


if __name__ == "__main__":
    print(json.dumps(read()))
