"""Real models, tokenizers and pipelines that many requests share, and what a watched run says about them."""

import importlib.util
import json
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("transformers", "peft", "diffusers"))),
    reason="needs the libraries",
)


def test_eight_threads_get_the_serial_answers(python):
    result = python((PROGRAMS / "shared_by_eight.py").read_text(), TORCHFIX_FX_ENABLE="shared-models")
    outcome = json.loads(result.stdout)
    if outcome["distilgpt2"] is None:
        assert outcome["stable diffusion"]["wrong"] == 0
        pytest.skip("distilgpt2 can't be downloaded")
    for served in outcome.values():
        assert served["wrong"] == 0 and served["most at once"] == 8


@pytest.mark.parametrize("enabled", ["", "shared-models"])
def test_overlapping_calls_are_reported_unless_they_are_kept_apart(enabled, python):
    result = python((PROGRAMS / "shared_and_watched.py").read_text(), TORCHFIX_FX_ENABLE=enabled)
    cured = {
        "other adapter names": ["shared-adapters"],
        "a call beside a disabled block": ["shared-adapters"],
        "other tokenizer options": ["shared-tokenizer"],
        "one pipeline": ["shared-pipeline"],
        "one scheduler": ["shared-pipeline"],
    }
    assert json.loads(result.stdout) == {
        "a switch during a call": ["adapter-switched"],
        "a switch before a call": ["adapter-switched"],
        **({} if enabled else cured),
    }


def test_a_peft_model_compiles_in_the_background_after_a_disabled_block(python):
    program = """
    import torch, torchfix_fx
    from torchfix_fx.check.scenarios.shared_models import ROWS, model_with_two_adapters
    torch.set_grad_enabled(False)
    model = model_with_two_adapters()
    with model.disable_adapter():
        model(ROWS)
    fast = torchfix_fx.compile_in_background(
        lambda x: (model(x), torch.compiler.is_dynamo_compiling()), backend="eager"
    )
    for is_compiled in (False, True):
        answer, was_compiled = fast(ROWS)
        assert torch.equal(answer, model(ROWS)) and was_compiled == is_compiled
        assert torchfix_fx.wait_for_compiles(100)
    """
    assert "in the call" not in python(program, TORCHFIX_FX_ENABLE="shared-models").stderr


@pytest.mark.parametrize("enabled", ["", "shared-models"])
def test_one_request_at_a_time_finds_a_pipeline_as_on_stock_diffusers(enabled, python):
    program = """
    import copy, torch
    from torchfix_fx.check.harness import Task
    from torchfix_fx.check.scenarios.shared_models import small_pipeline

    # A class's default stays readable on the class.
    pipeline = small_pipeline()
    type(pipeline)._guidance_scale = 5.0
    pipeline(2, 1.0)
    print(type(pipeline)._guidance_scale, pipeline._guidance_scale)

    # A shallow copy doesn't take the options of its original's call.
    pipeline = small_pipeline()
    pipeline(2, 1.0)
    twin = copy.copy(pipeline)
    pipeline(2, 7.0, lambda: print(twin._guidance_scale))

    # A call that a helper makes starts from the scheduler as its parent has it now.
    def call_from_a_helper():
        pipeline.scheduler.marker = "set during the call"
        Task(pipeline, 2, 1.0, lambda: print(getattr(pipeline.scheduler, "marker", None))).result()
        pipeline._interrupt = True

    pipeline(2, 1.0, call_from_a_helper)

    # `__wrapped__` gets past the decorator of `__call__`.
    class Decorated(type(pipeline)):
        @torch.no_grad()
        def __call__(self):
            return torch.is_grad_enabled()

    print(Decorated.__call__.__wrapped__(Decorated(pipeline.scheduler)))
    """
    printed = python(program, TORCHFIX_FX_ENABLE=enabled).stdout
    assert printed.splitlines() == ["5.0 1.0", "1.0", "set during the call", "True"]


@pytest.mark.parametrize("enabled", ["", "shared-models"])
def test_a_disabled_block_turns_on_the_layers_that_were_off_before_it(enabled, python):
    program = """
    import contextlib, torch
    from torchfix_fx.check.scenarios.shared_models import ROWS, model_with_two_adapters
    model = model_with_two_adapters()
    adapted = model(ROWS)
    for divisor in (1, 0):
        model.first.enable_adapters(False)
        with contextlib.suppress(ZeroDivisionError), model.disable_adapter():
            1 / divisor
        assert torch.equal(model(ROWS), adapted) and model.first.lora_A["one"].weight.requires_grad

    # peft makes the whole adapter trainable as it does so, and not only those layers.
    model.requires_grad_(False)
    model.first.enable_adapters(False)
    with model.disable_adapter():
        pass
    trainable = [weight.requires_grad for name, weight in model.named_parameters() if "lora_A.one" in name]
    assert len(trainable) > 1 and all(trainable)

    # If all were off, the block's end turns none on.
    model.disable_adapter_layers()
    with model.disable_adapter():
        model.first.enable_adapters(True)
    assert [layer.name for layer in model.get_layer_status() if layer.enabled] == ["model.first"]
    """
    python(program, TORCHFIX_FX_ENABLE=enabled)


def test_a_scripts_own_pipeline_can_be_sent_to_a_process_without_the_package(python):
    pytest.importorskip("cloudpickle")
    sender = """
    import cloudpickle, diffusers, pathlib
    class Pipeline(diffusers.DiffusionPipeline):
        def __init__(self, scheduler):
            self.register_modules(scheduler=scheduler)
        def __call__(self, steps):
            self._steps = steps
            self.scheduler.set_timesteps(self._steps)
            return len(self.scheduler.timesteps)
    pipeline = Pipeline(diffusers.DDIMScheduler())
    pipeline(2)
    pathlib.Path("pipeline").write_bytes(cloudpickle.dumps(pipeline))
    """
    python(sender, TORCHFIX_FX_ENABLE="shared-models")
    receiver = """
    import pathlib, pickle, sys
    sys.modules.update(dict.fromkeys(name for name in sys.modules if name.startswith("torchfix_fx")))
    assert pickle.loads(pathlib.Path("pipeline").read_bytes())(4) == 4
    """
    python(receiver, TORCHFIX_FX_DISABLE="1")
