"""Prints the state that this torch's threads share, and that neither a patch nor known.txt accounts for.

It runs each stress operation on one thread, with the patches on, and records every write to a module's global,
a class, or an object that was there before. A write that a patch has taken over doesn't show. It also reads
all of torch for decorators that keep what they have to restore on themselves. Run it with the interpreter of the
torch to try. It exits 1 if it finds anything new. State inside C++ is beyond it.
"""

import argparse
import sys
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from shared_state import decorators
from shared_state.scan import GLOBAL, sites_in
from shared_state.tracer import Tracer

from torchfix_fx.check import operations

KNOWN = Path(__file__).with_name("shared_state") / "known.txt"
UNDER_THE_LOCK = "compile lock:"  # A reason that begins so is checked.
DECORATORS = "decorators"


def reasons():
    """Each pattern of known.txt, with the heading above it."""
    found, heading = {}, ""
    for line in KNOWN.read_text().splitlines():
        if line.startswith("## "):
            heading = line.removeprefix("## ")
        elif pattern := line.partition("#")[0].strip():
            found[pattern] = heading
    return found


def reason_for(write, known, tracer):
    is_locked = write.under_compile_lock and write.state not in tracer.used_unlocked
    fitting = (reason for pattern, reason in known.items() if fnmatchcase(write.state, pattern))
    return next((each for each in fitting if is_locked or not each.startswith(UNDER_THE_LOCK)), None)


def locking_of(writes, tracer):
    if not all(each.under_compile_lock for each in writes):
        return "unlocked"
    reader = tracer.used_unlocked.get(writes[0].state)
    return f"under the compile lock, but used without it in {reader}" if reader else "under the compile lock"


def print_unreached(tracer):
    for filename in sorted({filename for filename, _ in tracer.lines_run}):
        for line, sites in sorted(sites_in(filename).items()):
            if (filename, line) not in tracer.lines_run:
                for site in (each for each in sites if each.kind == GLOBAL):
                    print(f"unreached  {site.name}  {filename}:{line}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "operations", nargs="*", help=f"those of the stress test, or {DECORATORS}. Default: all"
    )
    parser.add_argument("--all", action="store_true", help="also print what known.txt accounts for")
    parser.add_argument(
        "--unreached", action="store_true", help="also print writes to globals that didn't run"
    )
    options = parser.parse_args()
    table, tracer, known = operations.prepare(), Tracer(), reasons()
    for name in options.operations or (*table, DECORATORS):
        if name == DECORATORS:
            tracer.writes.update(decorators.unpatched_writes())
        else:
            tracer.run(table[name].run)
    by_state = defaultdict(list)
    for write in sorted(tracer.writes):
        by_state[write.state, reason_for(write, known, tracer)].append(write)
    for (state, reason), writes in by_state.items():
        if reason is None or options.all:
            remark = reason or locking_of(writes, tracer)
            print(f"{'known' if reason else 'NEW'}  {state}  {writes[0].place}  {remark}")
    if options.unreached:
        print_unreached(tracer)
    new = sum(reason is None for _, reason in by_state)
    print(f"torch {torch.__version__}: {len(by_state)} pieces of shared state, {new} of them new")
    sys.exit(bool(new))


if __name__ == "__main__":
    main()
