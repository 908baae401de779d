"""Runs files of torch's own test suite stock and patched, and fails if a test passes only on stock.

    python tools/torch_tests.py /path/to/pytorch/test test_fx.py

The tests must be of the installed torch release. They need pytest, expecttest and hypothesis.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

# Binary packages lack the C++ test libraries, and a failure to load them would skip whole classes.
RUN_PYTEST = """
import os, sys, threading, pytest, torch
load = torch.ops.load_library
torch.ops.load_library = lambda path: load(path) if os.path.exists(path) else None
if sys.argv.pop(1) == "True":
    threading.Thread(target=threading.Event().wait, daemon=True).start()
sys.exit(pytest.main(sys.argv[1:]))
"""


def start(options, report, disable):
    command = [sys.executable, "-c", RUN_PYTEST, str(options.idle_thread), "--noconftest", "-q"]
    command += ["-p", "no:cacheprovider", f"--junitxml={report}", *options.files]
    env = {**os.environ, "TORCHFIX_FX_DISABLE": disable, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        command, cwd=options.folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def passed(report):
    cases = ElementTree.parse(report).iter("testcase")
    bad = ("failure", "error", "skipped")
    return {
        f"{case.get('classname')}.{case.get('name')}"
        for case in cases
        if not any(each.tag in bad for each in case)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--idle-thread", action="store_true", help="some patches act only beside a thread")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        reports = {disable: Path(scratch, f"{disable}.xml") for disable in ("1", "0")}
        for process in [start(options, report, disable) for disable, report in reports.items()]:
            process.wait(3600)
        stock, patched = map(passed, reports.values())
    print(
        f"{len(stock)} pass on stock torch, {len(stock & patched)} of them patched",
        *sorted(stock - patched),
        sep="\n",
    )
    sys.exit(not stock or not stock <= patched)


if __name__ == "__main__":
    main()
