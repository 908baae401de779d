"""Shows what a new release changes in the functions that the patches depend on, and records their fingerprints.

    python tools/fingerprints.py ~/torch-envs 2.17                # since the newest tested release
    python tools/fingerprints.py ~/torch-envs 2.16 --since 2.15
    python tools/fingerprints.py ~/torch-envs 2.16 --new-libraries
    python tools/fingerprints.py ~/torch-envs 2.17 --record       # once the patches pass there

It makes the environments in FOLDER with uv. The old side has the tested release of each library. So has the new side,
unless --new-libraries is given.
"""

import argparse
import difflib
import json
import runpy
import subprocess
from pathlib import Path

from environments import ROOT, prepare, variables_for

RECORD = ROOT / "patches" / "fingerprints.py"
READER = Path(__file__).with_name("patched_functions.py")
LIBRARIES = ("transformers", "diffusers", "accelerate", "peft")  # Triton comes with torch.
HEADER = '''"""The newest tested release of each package, and the fingerprints of what each patch depends on there.

tools/fingerprints.py writes this file, except for the version of Python. engine/untested.py reads it.
"""
'''


def read(python):
    variables = {**variables_for(python), "TORCHFIX_FX_DISABLE": "1"}
    output = subprocess.check_output([python, READER], env=variables, cwd=python.parent)
    return json.loads(output.splitlines()[-1])


def functions_of(reading):
    """Each function's text, by patch and name. A property's getter and setter have one name."""
    texts = {}
    for patch, functions in reading["functions"].items():
        for name, _, text in functions:
            texts.setdefault((name, patch), []).extend(text.splitlines())
    return texts


def changes(old, new):
    """The patches that depend on each change, by the function's name and its diff."""
    before, after, found = functions_of(old), functions_of(new), {}
    for name, patch in sorted(before.keys() | after.keys()):
        if patch in old["functions"] and patch in new["functions"]:
            sides = (before.get((name, patch), []), after.get((name, patch), []))
            if diff := "\n".join(list(difflib.unified_diff(*sides, lineterm=""))[2:]):
                found.setdefault((name, diff), []).append(patch)
    return found


def report(old, new):
    versions = [f"{name} {old['versions'].get(name)} to {now}" for name, now in new["versions"].items()]
    found, lines = changes(old, new), [", ".join(versions)]
    for (name, diff), patches in found.items():
        lines += ["", f"## {name}", f"needed by: {', '.join(patches)}", diff]
    to_read = sorted({patch for patches in found.values() for patch in patches})
    lines += [
        "",
        f"{len({name for name, _ in found})} of {len({name for name, _ in functions_of(new)})} functions changed.",
    ]
    lines.append(f"Patches to read again: {', '.join(to_read) or 'none'}.")
    lines += [f"{patch} fails its probe: {reason}" for patch, reason in new["stood_down"].items()]
    for verb, one, other in (("end", old, new), ("begin", new, old)):
        if patches := sorted(one["functions"].keys() - other["functions"].keys()):
            lines.append(f"Patches that {verb} here: {', '.join(patches)}.")
    return "\n".join(lines)


def record(reading, before):
    """What this environment lacks stays as it was. torchrec, for one, has a build for only some releases of torch."""
    if reading["stood_down"]:
        raise SystemExit(f"these patches don't apply: {reading['stood_down']}")
    fingerprints = {
        patch: [f"{name} {digest}" for name, digest, _ in functions]
        for patch, functions in reading["functions"].items()
    }
    absent = tuple(f"{name}." for name in before["TESTED"].keys() - reading["versions"].keys())
    kept = {
        patch: found
        for patch, found in before["FINGERPRINTS"].items()
        if found and found[0].startswith(absent)
    }
    tested = json.dumps(before["TESTED"] | reading["versions"], indent=4)
    table = json.dumps(fingerprints | kept, indent=4)
    RECORD.write_text(
        f"{HEADER}\n# fmt: off\nTESTED = {tested}\nFINGERPRINTS: dict[str, list[str]] = {table}\n"
    )


def main():
    recorded = runpy.run_path(str(RECORD))
    tested = recorded["TESTED"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("release", help="of torch")
    parser.add_argument("--since", default=tested["torch"], metavar="RELEASE")
    parser.add_argument("--new-libraries", action="store_true", help="take the newest of each library")
    parser.add_argument("--record", action="store_true", help=f"write {RECORD.relative_to(ROOT)}")
    options = parser.parse_args()
    pinned = [f"{name}=={tested[name]}.*" for name in LIBRARIES]
    newest = [*LIBRARIES, *(f"--upgrade-package={name}" for name in LIBRARIES)]
    old = None if options.record else read(prepare(options.folder, options.since, *pinned))
    new = read(prepare(options.folder, options.release, *(newest if options.new_libraries else pinned)))
    if options.record:
        record(new, recorded)
    else:
        print(report(old, new))


if __name__ == "__main__":
    main()
