"""What docs/limits.md advises, in the overlap that fails without it."""

import argparse
import copy
import io
import threading

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torchfix_fx.check.harness import Backend, beside, expect_close, in_parallel
from torchfix_fx.check.scenarios.activities import Pausing, X


def test_export_and_functional_call_of_a_copy():
    layer = torch.nn.Linear(4, 4)
    expected, zeros = layer(X), {"layer.weight": torch.zeros(4, 4)}
    for use in (
        lambda model: torch.export.export(model, (X.clone(),), strict=False),
        lambda model: torch.func.functional_call(model, zeros, (X,)),
    ):
        with beside(lambda pause, use=use: use(Pausing(pause, copy.deepcopy(layer)))):
            expect_close(layer(X), expected)


def test_converting_after_the_load():
    def load(pause):
        layer = torch.nn.Linear(4, 4)
        pause()
        assert layer.to(torch.bfloat16).weight.dtype == torch.bfloat16

    with beside(load):
        assert (torch.arange(4) / 7).dtype == torch.float32


def test_checkpoint_that_keeps_its_dropout_masks():
    def keep_draws(context, operator, *args, **kwargs):
        is_draw = torch.Tag.nondeterministic_seeded in operator.tags
        return CheckpointPolicy.MUST_SAVE if is_draw else CheckpointPolicy.PREFER_RECOMPUTE

    def train(pause):
        def layer(x):
            pause()
            return torch.native_dropout(x.clone(), 0.5, True)[0]

        x = torch.ones(256, requires_grad=True)
        options = {"context_fn": lambda: create_selective_checkpoint_contexts(keep_draws)}
        y = checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False, **options)
        y.sum().backward()
        assert torch.equal(x.grad, y.detach())

    with beside(train):
        torch.rand(8)


def test_dropout_from_a_seed_of_its_own():
    def dropout(x, p, seed):
        generator = torch.Generator(x.device).manual_seed(seed)
        return x * torch.empty_like(x).bernoulli_(1 - p, generator=generator) / (1 - p)

    def train(pause):
        x = torch.ones(256, requires_grad=True)
        y = checkpoint(
            lambda x: (pause(), dropout(x, 0.5, 7))[1], x, use_reentrant=False, preserve_rng_state=False
        )
        y.sum().backward()
        assert torch.equal(x.grad, y.detach())
        return y

    with beside(train) as finish:
        torch.manual_seed(2), torch.rand(8)
        assert torch.equal(finish(), train(bool))


def test_one_lock_around_attention_choices_and_forward_mode():
    def work(_):
        for _ in range(20):
            with lock, sdpa_kernel(SDPBackend.MATH):
                expect_close(torch.func.jvp(torch.sin, (X,), (torch.ones(4),))[1], X.cos())

    lock = threading.Lock()
    in_parallel(work, 4)
    assert torch.backends.cuda.flash_sdp_enabled()


def test_safe_globals_added_once():
    def load(pause):
        pause()
        assert torch.load(io.BytesIO(saved.getvalue()), weights_only=True) == argparse.Namespace()

    torch.save(argparse.Namespace(), saved := io.BytesIO())
    torch.serialization.add_safe_globals([argparse.Namespace])
    with beside(load) as finish:
        load(finish)


def test_compiled_forward_and_backward_without_compiled_autograd():
    backend, x = Backend("aot_eager"), X.clone().requires_grad_()
    with beside(
        lambda pause: (torch.compile(lambda x: x.sin().sum(), backend=backend)(x).backward(), pause())
    ):
        X.clone().requires_grad_().exp().sum().backward()
    backend.expect(compiles=1, runs=1)
    expect_close(x.grad, X.cos())


def test_setting_made_by_each_thread_of_a_pool(python):
    python("""
        import torch._dynamo
        from concurrent.futures import ThreadPoolExecutor
        setting = (torch._dynamo.config, "cache_size_limit", 64)
        with ThreadPoolExecutor(2, initializer=setattr, initargs=setting) as pool:
            assert pool.submit(lambda: torch._dynamo.config.cache_size_limit).result(60) == 64
    """)
