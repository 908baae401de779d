"""The differential run: torch's own tests, and programs aimed at the patches, stock beside patched.

    python tools/torch_tests.py ~/torch-envs                # torch 2.7, 2.13 and 2.16, in both modes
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
from differential import comparison, suite
from differential.runs import MODES, Runs

RELEASES = ("2.7", "2.13", "2.16")
NEEDED = ("pytest", "expecttest", "hypothesis", "parameterized", "pyyaml", "cloudpickle")


def run_release(options, tests, release):
    libraries = ["transformers"] if release == "2.13" and not options.slice else []
    python = environments.prepare(options.folder, release, *NEEDED, *libraries)
    patterns = options.files or (suite.SLICE if options.slice else suite.WHOLE)
    files, is_clean = suite.files(tests, patterns, options.all), True
    runs = Runs(python, tests, options.folder / "results", options.watch)
    with closing(runs), ThreadPoolExecutor(options.jobs) as pool:
        for mode in options.mode:
            outcomes = []
            for outcome in pool.map(lambda file, mode=mode: comparison.compare(runs, file, mode), files):
                outcomes.append(outcome)
                for line in (*outcome.lost, *outcome.different):
                    print(f"torch {runs.version}, {mode}: {line}", flush=True)
            passing, noisy = sum(each.passing for each in outcomes), sum(each.noisy for each in outcomes)
            lost, different = (
                sum(len(each.lost) for each in outcomes),
                sum(len(each.different) for each in outcomes),
            )
            counts = f"{passing} pass on stock, {lost} lost, {different} different, {noisy} noisy"
            print(f"torch {runs.version}, {mode}: {counts}", flush=True)
            is_clean &= passing > 0 and not lost and not different
    return is_clean


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--torch", nargs="+", default=RELEASES, metavar="RELEASE")
    parser.add_argument("--mode", nargs="+", default=list(MODES), choices=list(MODES))
    parser.add_argument("--files", nargs="+", metavar="PATTERN", help="of torch's tests, or programs/NAME.py")
    parser.add_argument("--slice", action="store_true", help="only the files that CI runs")
    parser.add_argument(
        "--all", action="store_true", help="sample no file, and use Inductor wherever a test does"
    )
    parser.add_argument("--watch", action="store_true", help="with torchfix_fx.watch() on the patched side")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    tests = suite.fetch(options.folder).resolve()
    results = [run_release(options, tests, release) for release in options.torch]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
