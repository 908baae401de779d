"""Which thread gets CUDA graphs, with the recording left out so that no GPU is needed."""

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.__version__.startswith("2.11."), reason="cuda-graphs applies here")

PROGRAM = """
import torch
from torch._inductor import cudagraph_trees as trees
from torchfix_fx.check.harness import Task

def record(model, inputs, *args, **kwargs):
    return (lambda inputs: "graph"), "graph"

def other_thread():
    torch.compiler.cudagraph_mark_step_begin()
    compiled(torch.ones(1))
    return run([])

trees.cudagraphify, step = record, trees.CUDAGraphTreeManager.get_curr_generation
run = trees.cudagraphify_impl(lambda inputs: "plain", [], [], device_index=0, is_backward=False)
compiled = torch.compile(lambda x: x + 1, backend="eager")
first, before = run([]), step()
others = [Task(other_thread).result() for _ in range(2)]
moved_by_others = step() != before
compiled(torch.ones(1))
print(first, *others, run([]), moved_by_others, step() != before)
"""


def test_a_second_thread_is_warned_once(python):
    result = python(PROGRAM)
    assert result.stdout.split() == ["graph", "graph", "graph", "graph", "True", "True"]
    assert result.stderr.count("a second thread is running CUDA graphs") == 1


def test_only_the_first_thread_gets_graphs_and_moves_their_step(python):
    result = python(PROGRAM, TORCHFIX_FX_ENABLE="graphs-on-one-thread")
    assert result.stdout.split() == ["graph", "plain", "plain", "graph", "False", "True"]
    assert "torchfix-fx" not in result.stderr
