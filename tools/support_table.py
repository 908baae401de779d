"""Runs every scenario on every supported torch, stock and patched, and writes the results into the docs.

    python tools/support_table.py ~/torch-envs

FOLDER/2.5 to FOLDER/2.16 are used if they exist, and made with micromamba or uv if not: 2 to 5 GB each.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from environments import ROOT, prepare, variables_for

RELEASES = [f"2.{minor}" for minor in range(5, 17)]
# Two releases also get the libraries that some scenarios need.
LIBRARIES = dict.fromkeys(
    ("2.13", "2.16"), ("transformers", "accelerate", "diffusers", "peft", "onnx", "onnxscript")
)
CELLS = {"fixed": "fixed", "fine upstream": "ok", "known limit": "limit", "failing": "**FAILS**", "n/a": "-"}
INTRODUCTION = """# Support table

`python tools/support_table.py FOLDER` writes this page by running `torchfix-fx check` on each release,
on the CPU. [performance.md](performance.md) has the GPU results.

| cell | stock torch | with the package |
|---|---|---|
| fixed | fails | passes |
| ok | passes | passes |
| limit | fails | fails; see [limits.md](limits.md) |
| - | not run: it needs a GPU, a feature that this release lacks, or a library | not run |

The rows of an opt-in patch are run with it turned on. transformers, accelerate, diffusers, peft, onnx
and onnxscript are installed beside 2.13 and 2.16, and Triton comes with the CUDA builds. A row names the patches
that fix it on one release or another; the tool fails if a cell is "fixed" on a release that none of them covers.
"""


def check(python):
    command = [python, "-m", "torchfix_fx", "check", "--json"]
    done = subprocess.run(command, env=variables_for(python), cwd=python.parent, capture_output=True)
    report = json.loads(done.stdout)
    print(report["torch"], report["summary"], flush=True)
    for result in report["scenarios"]:
        if result["verdict"] in ("failing", "unexplained"):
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
        [
            [row[0]["name"], ", ".join(row[0]["patches"]), *(CELLS[each["verdict"]] for each in row)]
            for row in rows
        ],
    )
    (ROOT / "docs" / "support.md").write_text(
        f"{INTRODUCTION}\n## Totals\n\n{totals}\n\n## Scenarios\n\n{cells}\n"
    )

    limits, failing = ([report["summary"][key] for report in reports] for key in ("known limit", "failing"))
    fixed = [
        sum(each["verdict"] == "fixed" and not each["opt_in"] for each in report["scenarios"])
        for report in reports
    ]
    headline = (
        f"Depending on the torch release, the default settings cure {min(fixed)} to {max(fixed)} of the package's "
        f"test scenarios for the CPU. Another {min(limits)} to {max(limits)} are documented limits, and "
        f"{max(failing)} fail unexpectedly."
    )
    readme = ROOT / "README.md"
    readme.write_text(re.sub(r"(?<=<!-- headline -->\n).*", headline, readme.read_text()))
    return sum(failing)


def miscredited(report):
    fixed = (each for each in report["scenarios"] if each["verdict"] == "fixed")
    return [
        f"{report['torch']}: no patch in range for {each['name']}" for each in fixed if not each["in_range"]
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    reports = [check(prepare(folder, release, *LIBRARIES.get(release, ()))) for release in RELEASES]
    if any(report["summary"]["unexplained"] for report in reports):
        sys.exit("stock torch failed a scenario without its symptom")
    problems = [line for report in reports for line in miscredited(report)]
    sys.exit(write_docs(reports) or "\n".join(problems) or None)


if __name__ == "__main__":
    main()
