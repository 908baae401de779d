"""Requests that overlap on one peft model, fast tokenizer or diffusers pipeline."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from torchfix_fx.check.harness import (
    WAIT_SECONDS,
    Backend,
    Pause,
    Task,
    beside,
    expect,
    expect_close,
    expect_error,
    library,
    needs,
    scenario,
)
from torchfix_fx.check.symptoms import WRONG_VALUES

GROUP = "serving"
ROWS = torch.arange(8.0).reshape(2, 4) / 8


class Layers(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.head = (torch.nn.Linear(4, 4) for _ in range(3))

    def forward(self, x: Any, pause: Pause | None = None) -> Any:
        x = self.first(x)
        if pause is not None:
            pause()
        return self.head(self.second(x))


def model_with_two_adapters() -> Any:
    """Each also has a head of its own."""
    peft = library("peft")
    config = partial(
        peft.LoraConfig, target_modules=["first", "second"], modules_to_save=["head"], init_lora_weights=False
    )
    model = peft.get_peft_model(Layers(), config(), "one")
    model.add_adapter("two", config())
    for head in model.head.modules_to_save.values():
        torch.nn.init.normal_(head.bias)
    return model.eval()


@scenario("peft-adapters", symptom=WRONG_VALUES)
def requests_name_their_adapters() -> None:
    model = model_with_two_adapters()

    def request(names: list[str] | None, pause: Pause | None = None) -> Any:
        return model(ROWS, pause, adapter_names=names)

    choices = (["two", "two"], None, ["__base__", "one"])
    alone = [request(names) for names in choices]
    with beside(partial(request, choices[0])) as finish:
        expect_close(request(choices[1]), alone[1])
        expect_close(request(choices[2], lambda: expect_close(finish(), alone[0])), alone[2])
    with expect_error(ValueError, "adapter_names"):
        request(["two"] * 3)
    expect_close(request(None), alone[1])
    inner, backend = model.get_base_model(), Backend()
    inner.forward = torch.compile(inner.forward, backend=backend, fullgraph=True)
    for names, expected in [*zip(choices, alone, strict=True)] * 2:
        expect_close(request(names), expected)
    backend.expect(compiles=3, runs=6)


@scenario("peft-adapters", symptom=WRONG_VALUES)
def disable_adapter_blocks_cross() -> None:
    model, backend = model_with_two_adapters(), Backend()
    compiled, adapted = torch.compile(model.get_base_model(), backend=backend, fullgraph=True), model(ROWS)
    expect_close(compiled(ROWS), adapted)
    with model.disable_adapter():
        plain = model(ROWS)

    def expect_answers(expected: Any) -> None:
        expect_close(model(ROWS), expected)
        expect_close(compiled(ROWS), expected)

    def without_adapters(pause: Pause) -> None:
        with model.disable_adapter():
            pool.submit(bool).result(WAIT_SECONDS)
            pause()
            expect_answers(plain)
            pool.submit(expect_answers, plain).result(WAIT_SECONDS)

    # The pool's worker is started inside the first block.
    with ThreadPoolExecutor(1) as pool, beside(without_adapters) as finish:
        expect_answers(adapted)
        pool.submit(expect_answers, adapted).result(WAIT_SECONDS)
        expect(model.first.lora_A["one"].weight.requires_grad, "the adapter can't be trained meanwhile")
        without_adapters(finish)
    expect_answers(adapted)
    expect(len(backend.runs) == 8, "a call ran uncompiled")


@scenario(limit=True, symptom=WRONG_VALUES)
def set_adapter_reaches_other_requests() -> None:
    model = model_with_two_adapters()
    alone = model(ROWS)
    with beside(partial(model, ROWS)) as finish:
        model.set_adapter("two")
        expect_close(finish(), alone)


def pausing_tokenizer() -> Any:
    """A call on a thread that has set `here.pause` stops between storing its options and encoding."""
    tokenizers = library("tokenizers")
    fast: Any = library("transformers").PreTrainedTokenizerFast

    class Tokenizer(fast):
        here = threading.local()

        def set_truncation_and_padding(self, **options: Any) -> None:
            super().set_truncation_and_padding(**options)
            vars(self.here).pop("pause", bool)()

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "word": 1}, unk_token="<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return Tokenizer(tokenizer_object=backend, pad_token="<pad>")


@scenario("fast-tokenizers", symptom="another thread's options")
def tokenizer_calls_with_different_options() -> None:
    tokenizer, text = pausing_tokenizer(), "word " * 6

    def whole(pause: Pause) -> Any:
        tokenizer.here.pause = pause
        return tokenizer(text).input_ids

    with beside(whole) as finish:
        cut = Task(partial(tokenizer.encode, text, truncation=True, max_length=2))
        cut.wait_until_inside("wait")
        lengths = len(finish()), len(cut.result())
    expect(lengths == (6, 2), f"a call was cut by another thread's options: {lengths}")


def small_pipeline() -> Any:
    """It keeps its options and uses its scheduler as the pipelines of diffusers do."""
    diffusers = library("diffusers")
    base: Any = diffusers.DiffusionPipeline

    class Pipeline(base):
        def __init__(self, scheduler: Any) -> None:
            self.register_modules(scheduler=scheduler)

        def __call__(self, steps: int, guidance_scale: float, pause: Pause = bool) -> Any:
            self._guidance_scale, self._interrupt, sample = guidance_scale, False, ROWS
            self.scheduler.set_timesteps(steps)
            for index, timestep in enumerate(self.scheduler.timesteps):
                if index == 1:
                    pause()
                if self._interrupt:
                    return None
                noise = self.scheduler.scale_model_input(sample, timestep).sin() * self._guidance_scale
                sample = self.scheduler.step(noise, timestep, sample).prev_sample
            return sample

    return Pipeline(diffusers.DPMSolverMultistepScheduler())


@scenario("diffusers-pipelines")
def pipeline_with_a_wrapped_scheduler() -> None:
    pipeline = small_pipeline()
    expected, steps = pipeline(3, 1.0), list[None]()
    stock_step = pipeline.scheduler.step

    def step(*args: Any, **kwargs: Any) -> Any:
        steps.append(None)
        return stock_step(*args, **kwargs)

    pipeline.scheduler.step = step
    expect_close(pipeline(3, 1.0), expected)
    expect(len(steps) == 3, "the wrapper was passed over")


@scenario("diffusers-pipelines", symptom=f"{WRONG_VALUES}|out of bounds")
def pipeline_calls_cross() -> None:
    pipeline = small_pipeline()
    scheduler, alone = pipeline.scheduler, [pipeline(3, 1.0), pipeline(5, 7.5)]
    with beside(partial(pipeline, 3, 1.0)) as finish:
        expect_close(pipeline(5, 7.5, lambda: expect_close(finish(), alone[0])), alone[1])
    pipeline(4, 7.5)
    expect(
        pipeline.scheduler is scheduler and scheduler.step_index == 4 and pipeline._guidance_scale == 7.5,
        "the pipeline doesn't show its last call",
    )
    with beside(partial(pipeline, 3, 1.0)) as finish:
        pipeline._interrupt = True
        expect(finish() is None, "the call can't be stopped from outside")


@scenario("diffusers-pipelines", symptom=f"{WRONG_VALUES}|out of bounds")
def scheduler_gains_a_noise_sampler_during_a_call() -> None:
    def first_call(pause: Pause) -> Any:
        def add_a_sampler() -> None:
            pipeline.scheduler.noise_sampler = torch.nn.Identity()
            pause()

        return pipeline(3, 1.0, add_a_sampler)

    pipeline = small_pipeline()
    alone = [pipeline(3, 1.0), pipeline(5, 7.5)]
    with beside(first_call) as finish:
        expect_close(pipeline(5, 7.5, lambda: expect_close(finish(), alone[0])), alone[1])


@scenario("diffusers-pipelines")
def pipeline_calls_another_with_the_same_scheduler() -> None:
    def call_the_inner_one() -> None:
        inner(4, 1.0, lambda: seen.append(inner.scheduler))
        outer._interrupt = True

    outer, inner = small_pipeline(), small_pipeline()
    inner.scheduler, seen = outer.scheduler, list[Any]()
    outer(2, 1.0, call_the_inner_one)
    expect(seen == [outer.scheduler], "the inner call got a copy")


@scenario("diffusers-pipelines")
def compiled_code_reads_a_pipeline() -> None:
    def expect_its_own(scale: float) -> None:
        expect_close(compiled(ROWS), ROWS * scale)

    pipeline, backend = small_pipeline(), Backend()
    compiled = torch.compile(lambda x: x * pipeline._guidance_scale, backend=backend, fullgraph=True)
    for scale in (2.0, 3.0):
        pipeline(2, scale, partial(expect_its_own, scale))
    expect_its_own(3.0)
    expect(len(backend.runs) == 3, "it ran uncompiled")


@scenario("diffusers-pipelines")
def compiled_callback_changes_its_calls_options() -> None:
    def halve(x: Any) -> Any:
        pipeline._guidance_scale /= 2
        return x + 1

    pipeline, backend = small_pipeline(), Backend()
    expected = pipeline(3, 8.0, partial(halve, ROWS))
    expect_close(pipeline(3, 8.0, partial(torch.compile(halve, backend=backend), ROWS)), expected)
    backend.expect(compiles=1, runs=1)


@scenario("peft-adapters")
def tuner_that_freezes_more_weights_goes_on_training() -> None:
    peft = library("peft")
    needs(hasattr(peft, "UniLoraConfig"), "UniLoRA")
    model = peft.get_peft_model(Layers(), peft.UniLoraConfig(target_modules=["first"]))
    trained = [each for each in model.parameters() if each.requires_grad]
    with model.disable_adapter():
        model(ROWS)
    expect(all(each.requires_grad for each in trained), "the adapter stays frozen")
