"""The differential run: torch's own tests, and programs aimed at the patches, stock beside patched.

    python tools/torch_tests.py ~/torch-envs                # torch 2.7, 2.13 and 2.16, idle and awake
    python tools/torch_tests.py ~/torch-envs --torch 2.13 --mode busy
    python tools/torch_tests.py ~/torch-envs --torch 2.13 --mode idle --others
    python tools/torch_tests.py ~/torch-envs --slice        # what CI runs
    python tools/torch_tests.py ~/torch-envs --torch 2.13 --mode idle --files 'dynamo/test_hooks.py'

It fetches the tests and makes the environments in FOLDER, with micromamba and uv. Results are kept there by
file, so a run resumes, and stock's serve again after the package has changed. It exits 1 on any difference.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import environments
from differential import comparison, other_suites, suite
from differential.runs import MODES, Runs

RELEASES = ("2.7", "2.13", "2.16")
NEEDED = ("pytest", "expecttest", "hypothesis", "parameterized", "pyyaml", "cloudpickle")


def files_for(options, python, mode):
    if options.others:
        return other_suites.files(options.folder, python)
    patterns = options.files or (
        suite.SLICE if options.slice else suite.BUSY if mode == "busy" else suite.WHOLE
    )
    return suite.files(suite.fetch(options.folder).resolve(), patterns, options.all)


def run_mode(runs, pool, files, mode):
    """Print what differs, and return whether nothing does."""
    title, outcomes = f"torch {runs.version}, {mode}", []
    for outcome in pool.map(lambda file: comparison.compare(runs, file, mode), files):
        outcomes.append(outcome)
        for line in (*outcome.lost, *outcome.different):
            print(f"{title}: {line}", flush=True)
    passing, noisy = sum(each.passing for each in outcomes), sum(each.noisy for each in outcomes)
    lost, different = sum(len(each.lost) for each in outcomes), sum(len(each.different) for each in outcomes)
    print(f"{title}: {passing} pass on stock, {lost} lost, {different} different, {noisy} noisy", flush=True)
    if mode == "busy":
        by_stock = sum(pool.map(lambda file: comparison.lost_by_stock(runs, file), files))
        print(f"{title}: stock torch loses {by_stock}", flush=True)
    return passing > 0 and not lost and not different


def run_release(options, release):
    libraries = (
        other_suites.PACKAGES
        if options.others
        else ["transformers"] * (release == "2.13" and not options.slice)
    )
    python = environments.prepare(options.folder, release, *NEEDED, *libraries)
    runs = Runs(python, options.folder / "results", options.watch, options.enable)
    with closing(runs), ThreadPoolExecutor(options.jobs) as pool:
        results = [run_mode(runs, pool, files_for(options, python, mode), mode) for mode in options.mode]
    return all(results)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--torch", nargs="+", default=RELEASES, metavar="RELEASE")
    parser.add_argument("--mode", nargs="+", default=["idle", "awake"], choices=MODES)
    parser.add_argument("--files", nargs="+", metavar="PATTERN", help="of torch's tests, or programs/NAME.py")
    parser.add_argument(
        "--others", action="store_true", help="CPython's and the libraries' tests, not torch's"
    )
    parser.add_argument("--slice", action="store_true", help="only the files that CI runs")
    parser.add_argument(
        "--all", action="store_true", help="sample no file, and use Inductor wherever a test does"
    )
    parser.add_argument("--watch", action="store_true", help="with torchfix_fx.watch() on the patched side")
    parser.add_argument(
        "--enable", default="", metavar="NAMES", help="TORCHFIX_FX_ENABLE for the patched side"
    )
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    results = [run_release(options, release) for release in options.torch]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
