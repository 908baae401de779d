"""What docs/limits.md and docs/serving.md advise, in the overlap that fails without it."""

import argparse
import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchfix_fx import random_stream
from torchfix_fx.check.harness import Backend, beside, expect_close, in_parallel
from torchfix_fx.check.scenarios.activities import Pausing, X, pausing_at


def test_export_and_functional_call_of_a_copy():
    layer = torch.nn.Linear(4, 4)
    expected, zeros = layer(X), {"layer.weight": torch.zeros(4, 4)}
    for use in (
        lambda model: torch.export.export(model, (X.clone(),), strict=False),
        lambda model: torch.func.functional_call(model, zeros, (X,)),
    ):
        with beside(lambda pause, use=use: use(Pausing(pause, copy.deepcopy(layer)))):
            expect_close(layer(X), expected)


@pytest.mark.parametrize(("load_in", "served_in"), [(torch.bfloat16, torch.bfloat16), (None, torch.float32)])
def test_only_converting_after_the_load_leaves_served_code_alone(load_in, served_in, tmp_path):
    transformers = pytest.importorskip("transformers")

    def load(pause):
        with pausing_at(pause, lambda frame: frame.f_code is transformers.GPT2Model.__init__.__code__):
            model = transformers.GPT2Model.from_pretrained(tmp_path, dtype=load_in)
        assert model.to(torch.bfloat16).dtype == torch.bfloat16

    transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1)).save_pretrained(tmp_path)
    with beside(load):
        assert (torch.arange(4) / 7).dtype == served_in


def test_sampling_in_a_pool_with_a_stream_for_each_request():
    transformers = pytest.importorskip("transformers")

    def sample(after_each_token=bool):
        def go_on(tokens, scores):
            after_each_token()
            return scores

        options = {"do_sample": True, "min_new_tokens": 8, "max_new_tokens": 8, "logits_processor": [go_on]}
        return model.generate(torch.tensor([[1, 2]]), **options).tolist()

    def answer(seed):
        with random_stream(seed):
            return sample(in_step.wait)

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1)).eval()
    alone, in_step = (
        [(torch.manual_seed(seed), sample())[1] for seed in range(3)],
        threading.Barrier(3, timeout=60),
    )
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, range(3), timeout=120)) == alone and alone[0] != alone[1]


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
