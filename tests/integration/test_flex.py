import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import torchfix_fx
from torchfix_fx import compiled_flex_attention
from torchfix_fx.check.harness import Backend, expect_close, in_parallel


def attend(attention, length=16):
    q = torch.randn(1, 2, length, 16)
    expect_close(attention(q, q, q), scaled_dot_product_attention(q, q, q))


def test_device_spellings_agree_and_options_count():
    same = {compiled_flex_attention(device) for device in ("cuda", "cuda:0", 0, torch.device("cuda", 0))}
    assert len(same) == 1 and compiled_flex_attention("cuda:1") not in same
    options = {"epilogue_fusion": False}
    first = compiled_flex_attention("cpu", options=options, dynamic=False)
    assert first is compiled_flex_attention("cpu:0", dynamic=False, options=dict(options))
    options["epilogue_fusion"] = True
    assert first is not compiled_flex_attention("cpu", options=options, dynamic=False)


def test_threads_share_one_build_and_one_compile():
    backend = Backend("aot_eager")

    def work(_):
        attention = compiled_flex_attention("cpu", backend=backend)
        attend(attention)
        return attention

    assert len(set(in_parallel(work, 6))) == 1
    backend.expect(compiles=1, runs=6)


def test_each_device_has_its_own_budget_and_never_falls_back():
    backend = Backend()
    first, second = (compiled_flex_attention(device, backend=backend, dynamic=False) for device in (0, 1))
    with torch._dynamo.config.patch(cache_size_limit=1):
        attend(first, 16)
        attend(second, 24)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="dense"):
                attend(first, 24)
    backend.expect(compiles=2, runs=2)


def test_a_failing_or_disabled_compiler_is_an_error():
    def broken(graph, inputs):
        raise ValueError("no compiler here")

    with pytest.raises(RuntimeError, match=r"(?s)dense.*no compiler here"):
        attend(compiled_flex_attention("cpu", backend=broken))
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(RuntimeError, match="dense"):
        attend(compiled_flex_attention("cpu", backend=broken, dynamic=False))
    with torch._dynamo.config.patch(disable=True), pytest.raises(RuntimeError, match="dense"):
        attend(compiled_flex_attention("cpu", backend=Backend()))


def test_inside_a_compiled_model():
    backend, fetched_before = Backend(), compiled_flex_attention("cpu", backend="eager")

    def model(q, k, v):
        return (torchfix_fx.compiled_flex_attention(q.device)(q, k, v) + fetched_before(q, k, v)) / 2

    attend(torch.compile(model, backend=backend, fullgraph=True))
    backend.expect(compiles=1, runs=1)


def test_guarded_getters(python, tmp_path):
    # The module is the first to import torch, so it is half imported when the package activates.
    (tmp_path / "model.py").write_text("""
import functools, threading, torch
builds, second_builder = [], threading.Semaphore(0)

def build():
    builds.append(None)
    second_builder.release() if len(builds) > 1 else second_builder.acquire(timeout=0.5)
    return torch.neg

cache = {}
def get(device):
    if device not in cache:
        cache[device] = build()
    return cache[device]

class Holder:
    @classmethod
    @functools.cache
    def get(cls):
        return build()
""")
    code = """
        from model import Holder, builds, get
        import torch
        from torchfix_fx.check.harness import in_parallel
        for getter in (lambda _: get("cpu"), lambda _: Holder.get()):
            builds.clear()
            assert set(in_parallel(getter, 4)) == {torch.neg} and len(builds) == 1, builds
        assert torch.compile(lambda x: get("cpu")(x), backend="eager", fullgraph=True)(torch.ones(1)) == -1
    """
    done = python(code, TORCHFIX_FX_GUARD="model:get, model:Holder.get, model:absent")
    assert done.stderr.count("torchfix-fx:") == 1 and "model:absent is missing" in done.stderr
    python(code, status=1)
