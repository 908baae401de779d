import sys
from pathlib import Path

CENSUS = Path(__file__).parents[2] / "tools" / "census.py"


def census(python, **variables):
    arguments = [sys.executable, str(CENSUS), "unpickle graphs", "first call of a graph"]
    return python(f"import subprocess; subprocess.run({arguments!r}, timeout=180)", **variables).stdout


def test_it_finds_a_write_once_its_patch_is_off(python):
    assert ", 0 of them new" in census(python)
    found = census(python, TORCHFIX_FX_DISABLE="graph-code,graph-unpickling")
    assert "_CodeOnlyModule.forward" in found and "Node._repr_fn" in found
