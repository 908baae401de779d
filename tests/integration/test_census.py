import sys
from pathlib import Path

import pytest
import torch

CENSUS = Path(__file__).parents[2] / "tools" / "census.py"


def census(python, operations=("unpickle graphs", "first call of a graph"), **variables):
    arguments = [sys.executable, str(CENSUS), *operations]
    return python(f"import subprocess; subprocess.run({arguments!r}, timeout=180)", **variables).stdout


def test_it_finds_a_write_once_its_patch_is_off(python):
    assert ", 0 of them new" in census(python)
    found = census(python, TORCHFIX_FX_DISABLE="graph-code,graph-unpickling")
    assert "_CodeOnlyModule.forward" in found and "Node._repr_fn" in found


@pytest.mark.skipif(torch.__version__ < "2.11", reason="the flag is new in torch 2.11")
def test_the_compile_lock_is_no_excuse_for_what_is_read_without_it(python):
    found = census(python, ["cond"], TORCHFIX_FX_DISABLE="skip-rules")
    assert "NEW  torch._dynamo.trace_rules:_force_inline_flag" in found


def test_it_finds_a_decorator_that_saves_state_on_itself(python):
    assert ", 0 of them new" in census(python, ["decorators"])
    found = census(python, ["decorators"], TORCHFIX_FX_DISABLE="shared-autocast,profiler-labels")
    assert "NEW  torch.amp.autocast_mode:autocast.prev " in found and "record_function.record " in found
