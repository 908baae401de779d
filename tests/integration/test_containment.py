"""The package's own faults never become the program's."""

import json
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("programs") / "fault_in_each_hook.py"
# Breaks one of the engine's functions at its next call. It stands before `import torch._dynamo`.
BREAK = """
import torch, torchfix_fx
from torchfix_fx.engine import hiding, lifecycle, selection

def fail(*args):
    raise KeyError("on purpose")
"""
IS_SAFE = """
import torch._dynamo
states = {each["name"]: each["state"] for each in torchfix_fx.status()["patches"]}
applied = {name for name, state in states.items() if state == "applied"}
assert applied == lifecycle.applied.keys() and "waiting" not in states.values()
for name in applied:
    assert {states[each] for each in selection.needs_of(lifecycle.patches[name])} <= {"applied", "not-needed"}, name
layer, x = torch.nn.Linear(1, 1), torch.ones(1)
assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), torch.fx.symbolic_trace(layer)(x))
print(*applied)
"""


def test_a_fault_in_each_hook_in_turn(python):
    stock, patched = (
        json.loads(python(PROGRAM.read_text(), seconds=900, TORCHFIX_FX_DISABLE=off).stdout) for off in "10"
    )
    assert patched["results"] == stock["results"] and len(patched["problems"]) > 100
    assert not {hook: problem for hook, problem in patched["problems"].items() if problem}


@pytest.mark.parametrize(
    ("damage", "keeps_some"),
    [
        ("lifecycle._try = fail", True),
        ("hiding.hide_from_dynamo = fail", False),
        ("lifecycle._turn_off_dependants = fail", False),
    ],
)
def test_a_fault_in_the_engine_leaves_a_safe_subset_and_a_true_status(damage, keeps_some, python):
    done = python(BREAK + damage + IS_SAFE)
    assert bool(done.stdout.split()) == keeps_some
    assert done.stderr.count("torchfix-fx:") == 1 and "the engine failed with KeyError" in done.stderr


def test_a_fault_in_watching_turns_no_fix_off(python):
    code = """
        import torch._dynamo, torchfix_fx
        print(*(each["name"] for each in torchfix_fx.status()["patches"] if each["state"] == "applied"))
    """
    fault = "from torchfix_fx.recording import session; session.start_from_environment = lambda: 1 / 0"
    done = python(f"\n        {fault}{code}", TORCHFIX_FX_REPORT="report.json")
    assert done.stdout == python(code).stdout and "watching failed" in done.stderr


def test_a_failed_patch_shows_in_the_summary_and_fails_a_strict_apply(command, tmp_path):
    (tmp_path / "program.py").write_text(
        "import pytest, torch, torchfix_fx\n"
        "from torchfix_fx.patches.fx import graph_code\n"
        "graph_code.Lock = None\n"
        "assert torch.fx.symbolic_trace(lambda x: x + 1)(1) == 2\n"
        "with pytest.raises(torchfix_fx.PatchError, match='graph-code: TypeError'):\n"
        "    torchfix_fx.apply(strict=True)\n"
    )
    assert "patch-failed, 1 in all" in command("run", "program.py").stderr
