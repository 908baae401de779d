"""What a random stream does on a GPU, beyond the scenarios. Each program starts CUDA for itself."""

import pytest
import torch
from test_streams import DIRECT_DRAWS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
START = """
import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint
from torchfix_fx import random_stream
from torchfix_fx.check.harness import Task, in_parallel

def alone(seed):
    return torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(seed)).tolist()
"""


def test_seeds_that_wait_for_cuda_to_start_go_to_their_own_streams(python):
    python(f"""{START}
with random_stream(0):
    pass
torch.manual_seed(1)
with random_stream(2):
    torch.cuda.manual_seed(3)
    assert not torch.cuda.is_initialized()
    assert torch.rand(4, device="cuda").tolist() == alone(3)
assert torch.rand(4, device="cuda").tolist() == alone(1)
""")


def test_reduce_overhead(python):
    python(f"""{START}
step = torch.compile(lambda x: dropout(x) + torch.rand_like(x), mode="reduce-overhead")
def run():
    return [step(torch.ones(64, device="cuda")).tolist() for _ in range(5)]
expected = [(torch.manual_seed(seed), run())[1] for seed in range(2)]
assert [random_stream(seed)(run)() for seed in range(2)] == expected
if torch.__version__.startswith("2.11."):
    assert in_parallel(lambda seed: random_stream(seed)(run)(), 2) == expected
""")


def test_recurrent_dropout_warns(python):
    code = f"""{START}
with random_stream(1):
    torch.nn.LSTM(4, 4, 2, dropout=0.5).cuda()(torch.ones(2, 4, device="cuda"))
"""
    assert python(code).stderr.count("recurrent module on a GPU doesn't draw") == 1


@pytest.mark.parametrize("graphsafe", [True, False])
def test_compiled_checkpoint_has_the_right_gradient_and_follows_the_seed_or_warns(graphsafe, python):
    done = python(f"""{START}
import torch._functorch.config
torch._functorch.config.graphsafe_rng_functionalization = {graphsafe}
@torch.compile(backend="aot_eager")
def step(x):
    return checkpoint(lambda x: torch.rand_like(x) * x.pow(2) / 2, x, use_reentrant=False)
def run():
    y = step(x := torch.ones(64, device="cuda", requires_grad=True))
    y.sum().backward()
    assert torch.allclose(x.grad, 2 * y)
    return y.tolist()
torch.manual_seed(1)
expected = run()
print(random_stream(1)(run)() == expected)
""")
    assert (done.stdout.strip(), "compiled checkpoint" in done.stderr) == (str(not graphsafe), graphsafe)


def test_direct_draws_keep_their_gradients_and_warn(python):
    done = python(DIRECT_DRAWS + "Task(train, 'cuda').result()", TORCHFIX_FX_ENABLE="thread-streams")
    assert done.stderr.count("default generator directly") == 1


@pytest.mark.skipif(torch.__version__ < "2.10", reason="no checkpoints in a capture")
def test_checkpoint_in_a_capture(python):
    python(f"""{START}
def run():
    x, graph, side = torch.ones(256, device="cuda", requires_grad=True), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    def step():
        y = checkpoint(dropout, x, use_reentrant=False)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        results = step()
    graph.replay()
    return [each.tolist() for each in results]
torch.manual_seed(1)
expected = run()
assert random_stream(1)(run)() == expected
torch.manual_seed(1)
assert run() == expected
""")
