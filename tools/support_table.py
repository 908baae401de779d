"""Runs every scenario on every supported torch, stock and patched, and writes the results into the docs.

    python tools/support_table.py ~/torch-envs

FOLDER/2.5 to FOLDER/2.16 are used if they exist, and made with uv if not: about 5 GB each.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASES = [f"2.{minor}" for minor in range(5, 17)]
CELLS = {"fixed": "fixed", "fine upstream": "ok", "known limit": "limit", "failing": "**FAILS**", "n/a": "-"}
INTRODUCTION = """# Support table

`python tools/support_table.py FOLDER` writes this page by running `torchfix-fx check` on each release,
on the CPU. [performance.md](performance.md) has the GPU results.

| cell | stock torch | with the package |
|---|---|---|
| fixed | fails | passes |
| ok | passes | passes |
| limit | fails | fails; see [limits.md](limits.md) |
| - | not run: it needs a GPU, a feature that this release lacks, or transformers | not run |

The `random-streams` rows are run with that opt-in patch turned on.
"""


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


def check(folder, wheel, release):
    home = folder / release
    python = home / "bin" / "python"
    if not python.exists():
        uv("venv", "--python", sys.executable, home)
        uv("pip", "install", "--python", python, f"torch=={release}.*", "numpy", "setuptools", "transformers")
    uv(
        "pip",
        "install",
        "--python",
        python,
        "--compile-bytecode",
        "--reinstall-package",
        "torchfix-fx",
        wheel,
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("TORCHFIX_FX_")}
    env["CUDA_VISIBLE_DEVICES"] = ""
    if (home / "conda-meta").exists():
        env["CONDA_PREFIX"] = str(home)  # conda-forge's Inductor looks for its headers there.
    done = subprocess.run(
        [python, "-m", "torchfix_fx", "check", "--json"], env=env, cwd=home, capture_output=True
    )
    report = json.loads(done.stdout)
    print(report["torch"], report["summary"], flush=True)
    for result in report["scenarios"]:
        if result["verdict"] == "failing":
            print(result["name"], result["detail"], result["log"], sep="\n", flush=True)
    return report


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def write_docs(reports):
    rows = list(zip(*(report["scenarios"] for report in reports), strict=True))
    totals = table(
        ["torch", *CELLS], [[report["torch"], *map(report["summary"].get, CELLS)] for report in reports]
    )
    cells = table(
        ["scenario", "patch", *RELEASES],
        [[row[0]["name"], row[0]["patch"] or "", *(CELLS[each["verdict"]] for each in row)] for row in rows],
    )
    (ROOT / "docs" / "support.md").write_text(
        f"{INTRODUCTION}\n## Totals\n\n{totals}\n\n## Scenarios\n\n{cells}\n"
    )

    def count(verdict):
        return sum(any(each["verdict"] == verdict for each in row) for row in rows)

    headline = (
        f"Across torch {RELEASES[0]} to {RELEASES[-1]} on the CPU, {count('fixed')} scenarios that fail on stock torch "
        f"pass with the package, {count('known limit')} are known limits on some release, and {count('failing')} fail."
    )
    readme = ROOT / "README.md"
    readme.write_text(re.sub(r"(?<=<!-- headline -->\n).*", headline, readme.read_text()))
    return count("failing")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="releases to run at a time; each takes two cores")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as built, ThreadPoolExecutor(options.jobs) as pool:
        uv("build", "--out-dir", built, ROOT)
        run = partial(check, options.folder.resolve(), next(Path(built).glob("*.whl")))
        sys.exit(bool(write_docs(list(pool.map(run, RELEASES)))))


if __name__ == "__main__":
    main()
