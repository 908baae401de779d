"""Beside the patches that vLLM and unsloth make to torch as they are imported. Their .py files are enough."""

import importlib.util

import pytest

IS_STILL_CURED = """
import torchfix_fx
from torchfix_fx.check.harness import Task, beside, warm_call
from torchfix_fx.check.scenarios import activities
call = warm_call()
with beside(activities.symbolic_trace):
    call()
config = torch._dynamo.config
with beside(lambda pause: config.patch(verbose=True)(pause)()):
    assert not config.verbose and not Task(getattr, config, "verbose").result()
assert torch.equal(torch.compile(torch.sin)(activities.X), activities.X.sin())
assert not [each for each in torchfix_fx.status()["patches"] if each["state"] in ("stood-down", "failed")]
"""
VLLM = """
import vllm, torch._inductor.compile_fx
theirs = torch._inductor.pattern_matcher.fallback_node_due_to_unsupported_type.__module__
print(theirs, torch._inductor.config.compile_threads)
"""
# The package as a whole wants a GPU.
UNSLOTH = """
import importlib.util, os, sys, torch._dynamo
path = os.path.join(os.path.dirname(importlib.util.find_spec("unsloth").origin), "import_fixes.py")
spec = importlib.util.spec_from_file_location("fixes", path)
fixes = sys.modules["fixes"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(fixes)
fixes.fix_dynamo_config_thread_visibility()
print(type(torch._dynamo.config).__setattr__.__code__.co_filename)
"""


@pytest.mark.parametrize(
    ("library", "start_up"), [("vllm", VLLM), ("unsloth", UNSLOTH)], ids=["vllm", "unsloth"]
)
def test_theirs_and_ours_both_work(library, start_up, python):
    if not importlib.util.find_spec(library):
        pytest.skip(f"no {library}")
    stock = python(start_up, TORCHFIX_FX_DISABLE="1").stdout.splitlines()[-1]
    assert library in stock, "it doesn't patch this torch"
    assert python(start_up + IS_STILL_CURED).stdout.splitlines()[-1] == stock
