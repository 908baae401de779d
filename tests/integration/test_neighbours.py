"""Real programs and libraries that share an interpreter with the package."""

import copy
import io
import json
import pickle
import shutil

import pytest
import torch


def test_inductor_output_and_cache_keys_are_unchanged(python, tmp_path):
    code = """
        import json, math, torch
        from torch._dynamo.utils import counters
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 4)
        torch._inductor.config.fx_graph_cache = True
        step = torch.compile(lambda x: layer(x).sin().sum() / math.sqrt(max(x.ndim, 3)), dynamic=False)
        step(torch.rand(2, 4)).backward()
        hits = {name: counters["inductor"][f"fxgraph_cache_{name}"] for name in ("hit", "miss")}
        print(json.dumps({"values": layer.weight.grad.tolist(), "misses": hits["miss"], "hits": hits["hit"]}))
    """
    cache = tmp_path / "cache"

    def run(disable):
        return json.loads(
            python(code, TORCHFIX_FX_DISABLE=disable, TORCHINDUCTOR_CACHE_DIR=str(cache)).stdout
        )

    def generated_code():
        return {path.name: path.read_text() for path in cache.glob("??/*.py")}

    stock, written = run("1"), generated_code()
    patched = run("0")
    assert (stock["misses"], patched["misses"], patched["hits"]) == (2, 0, 2) and written

    for folder in ("fxgraph", "aotautograd"):  # Now the other way round, generating the code again.
        shutil.rmtree(cache / folder, ignore_errors=True)
    for path in list(cache.glob("??/*.py")):
        path.unlink()
    assert run("0") == stock and generated_code() == written
    assert run("1") == patched


class Checking(torch.nn.Linear):
    def forward(self, x):
        return x if torch.compiler.is_compiling() else x @ self.weight


def test_models_pickle_copy_and_script():
    model, x = torch.nn.Sequential(Checking(4, 4), torch.nn.Tanh()), torch.ones(4)
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(model), saved)
    traced, compiled = torch.fx.symbolic_trace(model), torch.compile(model[1], backend="eager")
    copies = [
        make(each)
        for each in (model, traced)
        for make in (copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)))
    ]
    for each in (*copies, torch.jit.script(traced), torch.jit.load(io.BytesIO(saved.getvalue()))):
        torch.testing.assert_close(each(x), model(x))
    torch.testing.assert_close(pickle.loads(pickle.dumps(compiled))(x), x.tanh())
    assert b"torchfix" not in pickle.dumps((model, traced, compiled))


def test_from_pretrained_can_be_sent_to_a_process_without_the_package(python):
    pytest.importorskip("diffusers"), pytest.importorskip("cloudpickle")
    python("""
        import cloudpickle, diffusers
        layout = dict(block_out_channels=(32,), down_block_types=("DownBlock1D",), up_block_types=("UpBlock1D",))
        diffusers.UNet1DModel(**layout).save_pretrained("model")
        with open("loader", "wb") as file:
            cloudpickle.dump(diffusers.UNet1DModel.from_pretrained, file)
    """)
    code = """
        import pickle, sys
        sys.modules.update(dict.fromkeys(name for name in sys.modules if name.startswith("torchfix_fx")))
        import torch
        with open("loader", "rb") as file:
            assert pickle.load(file)("model", torch_dtype=torch.bfloat16).dtype == torch.bfloat16
        assert torch.get_default_dtype() == torch.float32
    """
    python(code, TORCHFIX_FX_DISABLE="1")


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_a_model_with_an_autocast_decorator_compiles_in_the_worker_that_it_is_sent_to(disabled, python):
    pytest.importorskip("cloudpickle")
    python("""
        import cloudpickle, pathlib, torch
        class Model(torch.nn.Linear):
            @torch.autocast("cpu", dtype=torch.bfloat16)
            def forward(self, x):
                return torch.nn.functional.linear(x, self.weight), torch.compiler.is_dynamo_compiling()
        pathlib.Path("model").write_bytes(cloudpickle.dumps(Model(2, 2)))
    """)
    code = """
        import pathlib, pickle, torch
        saved = pathlib.Path("model").read_bytes()
        result, was_compiled = torch.compile(pickle.loads(saved), backend="eager", fullgraph=True)(torch.ones(2))
        assert result.dtype == torch.bfloat16 and was_compiled
    """
    python(code, TORCHFIX_FX_DISABLE=disabled)


def test_a_thread_pool_whose_module_a_test_has_dropped(python):
    program = """
        import sys, torch
        from multiprocessing.pool import ThreadPool
        del sys.modules["multiprocessing.pool"]  # As the end of a mock.patch.dict(sys.modules) does.
        with ThreadPool(1) as pool:
            assert pool.apply_async(abs, [-1]).get(60) == 1
    """
    assert "torchfix-fx" not in python(program).stderr


def test_transformers_generate_from_a_thread_pool(python):
    pytest.importorskip("transformers")
    python("""
        import functools, torch
        from concurrent.futures import ThreadPoolExecutor
        from transformers import LlamaConfig, LlamaForCausalLM
        from torchfix_fx.check.harness import Backend

        backend = Backend("aot_eager")
        torch.compile = functools.partial(torch.compile, backend=backend)
        torch._dynamo.config.cache_size_limit = 64
        torch.manual_seed(0)
        size = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
        model = LlamaForCausalLM(LlamaConfig(**size, attn_implementation="sdpa")).eval()
        prompts = list(torch.randint(3, 64, (4, 1, 5)))

        def generate(prompt):
            return model.generate(prompt, max_new_tokens=2, do_sample=False).tolist()

        expected = list(map(generate, prompts))
        model.config._attn_implementation = "flex_attention"
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(generate, prompts, timeout=180)) == expected
        assert len(backend.runs) >= 8
    """)


def test_ddp_ranks_with_compiling_threads(python):
    code = """
        import copy, torch
        import torch.distributed as dist
        from torchfix_fx.check.harness import Backend, Task, expect_close, in_parallel, warm_call
        from torchfix_fx.check.scenarios.activities import Pausing
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model, batches = Pausing(bool), torch.randn(2, 3, 4)  # In DDP, Dynamo skips a bare Linear.
        reference, backend = copy.deepcopy(model), Backend("aot_eager")
        step = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend=backend)
        others = [Task(warm_call, function) for function in (lambda x: x.cos(), lambda x: x.tan())]
        for _ in range(3):
            model.zero_grad()
            step(batches[dist.get_rank()]).sum().backward()
        [other.result() for other in others]
        (reference(batches).sum() / 2).backward()
        expect_close(model.layer.weight.grad, reference.layer.weight.grad)
        assert len(backend.runs) >= 3
        dist.destroy_process_group()
        print("rank done")
    """
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    done = python(
        code, *launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", GLOO_SOCKET_IFNAME="lo"
    )
    assert done.stdout.count("rank done") == 2


def test_dataloader_workers_compile_while_the_parent_does(python):
    python("""
        import torch
        from torchfix_fx.check.harness import beside
        from torchfix_fx.check.scenarios.activities import compile_backend

        def collate(batch):
            double = torch.compile(lambda x: (x * 2, torch.compiler.is_dynamo_compiling()), backend="eager")
            return double(torch.tensor(batch))

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                options = dict(num_workers=1, multiprocessing_context=method, collate_fn=collate, timeout=40)
                with beside(compile_backend):
                    ((values, compiled),) = torch.utils.data.DataLoader([1, 2], batch_size=2, **options)
                assert compiled and values.tolist() == [2, 4]
    """)


def test_beside_the_startup_hook_of_coverage(python, tmp_path):
    coverage = pytest.importorskip("coverage")
    (tmp_path / "settings.ini").write_text("[run]\ninclude = program.py\n")
    code = """
        import torch, torchfix_fx
        torch.fx.symbolic_trace(lambda x: x + 1)
        assert "stood-down" not in str(torchfix_fx.apply(strict=True))
    """
    python(code, COVERAGE_PROCESS_START="settings.ini")
    data = coverage.CoverageData(tmp_path / ".coverage")
    data.read()
    assert sorted(data.lines(str(tmp_path / "program.py"))) == [2, 3, 4]


def test_warnings_as_errors(python):
    code = """
        import torch
        torch.fx.symbolic_trace(torch.nn.Linear(2, 2))
        assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
    """
    assert "nonsense" in python(code, "-W", "error", TORCHFIX_FX_DISABLE="nonsense").stderr
