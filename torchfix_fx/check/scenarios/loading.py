"""Models loaded on several threads, through the libraries that are installed."""

from __future__ import annotations

import importlib.util
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchfix_fx.check.harness import (
    Pause,
    Task,
    beside,
    expect,
    library,
    needs,
    scenario,
    wait,
)
from torchfix_fx.check.scenarios.activities import X

GROUP = "serving"
_here = threading.local()


def _pause_here() -> None:
    vars(_here).pop("pause", bool)()


def _expect_a_real_layer() -> None:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        weight = torch.nn.Linear(4, 4, dtype=torch.float32).weight
        torch.manual_seed(0)
        expected = torch.empty(4, 4, dtype=torch.float32).uniform_(-0.5, 0.5)
    expect(
        not weight.is_meta and torch.allclose(weight, expected), "a new layer is on meta, or not initialised"
    )


def _loads_cross(load: Callable[[Any], Any], run: Callable[[Any], Any]) -> None:
    """Each load stands still in its model's constructor. The first to begin is the first to end."""

    def load_and_run(dtype: Any, pause: Pause) -> Any:
        _here.pause = pause
        with torch.no_grad():
            return run(load(dtype))

    for first, second in (
        (torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, None),
        (torch.float64, torch.float32),
    ):
        alone, first_has_ended = [load_and_run(dtype, bool) for dtype in (first, second)], threading.Event()
        with beside(partial(load_and_run, first)) as finish:
            _expect_a_real_layer()
            later = Task(load_and_run, second, partial(wait, first_has_ended))
            later.wait_until_inside("wait")
            results = [finish()]
        first_has_ended.set()
        results.append(later.result())
        for result, expected in zip([*results, load_and_run(first, bool)], [*alone, alone[0]], strict=True):
            expect(
                result.dtype == expected.dtype and torch.equal(result, expected), "a load gives other values"
            )
        expect(
            torch.get_default_dtype() == torch.float32, f"the default is left at {torch.get_default_dtype()}"
        )
    _expect_a_real_layer()


@scenario("transformers-loading", symptom="a load gives other values|a new layer is on meta")
def transformers_loads_cross() -> None:
    transformers = library("transformers")
    stock_model: Any = transformers.GPT2LMHeadModel

    class Model(stock_model):
        def __init__(self, config: Any) -> None:
            _pause_here()
            super().__init__(config)

    with tempfile.TemporaryDirectory() as folder:
        config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32)
        stock_model(config).save_pretrained(folder)
        _loads_cross(
            lambda dtype: Model.from_pretrained(folder, torch_dtype=dtype),
            lambda model: model(torch.arange(6)[None]).logits,
        )


@scenario("transformers-loading", symptom="trusts every kernel")
def trust_in_kernels_stays_with_its_load() -> None:
    library("transformers.modeling_utils")
    kernels = library("transformers.integrations.hub_kernels")
    needs(hasattr(kernels, "allow_all_hub_kernels"), "allow_all_kernels")

    def load(pause: Pause) -> None:
        with kernels.allow_all_hub_kernels():
            pause()
            expect(kernels.ALLOW_ALL_KERNELS, "the block has lost its effect")
            expect(Task(getattr, kernels, "ALLOW_ALL_KERNELS").result(), "its helper doesn't see it")

    with beside(load) as finish:
        expect(not kernels.ALLOW_ALL_KERNELS, "another thread trusts every kernel")
        load(finish)
    expect(not kernels.ALLOW_ALL_KERNELS, "the process still trusts every kernel")


@scenario("transformers-classes", symptom="was built with")
def class_patches_of_loads_cross() -> None:
    transformers, bert = library("transformers"), library("transformers.models.bert.modeling_bert")
    needs(importlib.util.find_spec("transformers.monkey_patching"), "apply_patches")
    patching, original = library("transformers.monkey_patching"), bert.BertPooler
    config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=0, num_attention_heads=1)
    fast, fused = (type(name, (original,), {}) for name in ("Fast", "Fused"))

    def load(kind: type, pause: Pause) -> None:
        patching.clear_patch_mapping()
        patching.register_patch_mapping({} if kind is original else {"BertPooler": kind})
        with patching.apply_patches():
            pause()
            built = bert.BertModel(config).pooler
            expect(type(built) is kind, f"a model was built with {type(built).__name__}, not {kind.__name__}")
            expect(isinstance(built, bert.BertPooler), "isinstance gives another answer")

    for first, second in ((fast, fast), (fast, fused), (fused, original), (original, fast)):
        with beside(partial(load, first)) as finish:
            load(second, finish)
        expect(bert.BertPooler is original, "a replacement has stayed")


def diffusers_model_class() -> Any:
    diffusers = library("diffusers")
    model_mixin: Any = diffusers.ModelMixin
    config_mixin: Any = diffusers.ConfigMixin

    class Model(model_mixin, config_mixin):
        config_name = "config.json"

        @diffusers.configuration_utils.register_to_config
        def __init__(self, width: int = 4) -> None:
            _pause_here()
            super().__init__()
            self.layer = torch.nn.Linear(width, width)

    return Model


@scenario("diffusers-loading", symptom="a new layer is on meta")
def diffusers_loads_cross() -> None:
    kind = diffusers_model_class()
    with tempfile.TemporaryDirectory() as folder:
        kind().save_pretrained(folder)
        _loads_cross(
            lambda dtype: kind.from_pretrained(folder, torch_dtype=dtype),
            lambda model: model.layer(X.to(model.dtype)),
        )


def _empty_blocks_cross(init_empty_weights: Any) -> None:
    def build(pause: Pause) -> None:
        with init_empty_weights():
            pause()
            expect(torch.nn.Linear(4, 4).weight.is_meta, "the block has lost its effect")

    with beside(build) as finish:
        _expect_a_real_layer()
        build(finish)
    _expect_a_real_layer()


@scenario("accelerate-loading", symptom="a new layer is on meta")
def accelerate_blocks_cross() -> None:
    _empty_blocks_cross(library("accelerate").init_empty_weights)


@scenario("accelerate-loading")
def another_thread_wraps_register_parameter_by_hand() -> None:
    """vLLM has a copy of accelerate's block that does so."""

    def build(pause: Pause) -> Any:
        with accelerate.init_empty_weights():
            pause()
            return torch.nn.Linear(2, 2)

    accelerate = library("accelerate")
    module: Any = torch.nn.Module
    stock = module.register_parameter
    with beside(build) as finish:
        found = module.register_parameter
        module.register_parameter = lambda *args: found(*args)
        torch.nn.Linear(2, 2)
        module.register_parameter = found
        expect(finish().weight.is_meta, "the block has lost its effect")
    expect(module.register_parameter is stock, "register_parameter was not put back")


@scenario("peft-loading", symptom="a new layer is on meta")
def peft_blocks_cross() -> None:
    _empty_blocks_cross(library("peft.utils.integrations").init_empty_weights)


@scenario("torchrec-tracing-flag", symptom="is told that it is tracing")
def torchrec_traces_cross() -> None:
    tracer = library("torchrec.fx.tracer")

    def trace(pause: Pause) -> None:
        def traced(x: Any) -> Any:
            pause()
            expect(tracer.is_fx_tracing(), "the trace has lost its flag")
            return x + 1

        tracer.Tracer().trace(traced)

    with beside(trace) as finish:
        expect(not tracer.is_fx_tracing(), "another thread is told that it is tracing")
        trace(finish)
    expect(not tracer.is_fx_tracing(), "the flag has stayed up")
