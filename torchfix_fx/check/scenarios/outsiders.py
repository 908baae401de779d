"""Where a block stops: its helpers see it, and work that only shares their threads does not."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torchfix_fx.check.harness import WAIT_SECONDS, Pause, Task, beside, expect, library, scenario, wait

GROUP = "serving"


def _builds_on_meta() -> bool:
    return bool(torch.nn.Linear(4, 4).weight.is_meta)


@scenario("accelerate-loading", symptom="an unrelated job built its layer on meta")
def pool_worker_helps_only_the_jobs_of_the_block() -> None:
    def job_builds_on_meta() -> bool:
        return pool.submit(_builds_on_meta).result(WAIT_SECONDS)

    def build_empty(pause: Pause) -> None:
        with accelerate.init_empty_weights():
            expect(job_builds_on_meta(), "the job that started the worker missed the block")
            pause()
            expect(job_builds_on_meta(), "the block's job missed it, after an unrelated job")

    accelerate, pool = library("accelerate"), ThreadPoolExecutor(1)
    with beside(build_empty):
        expect(not job_builds_on_meta(), "an unrelated job built its layer on meta")


@scenario("accelerate-loading", symptom="on meta after its block has ended")
def helper_is_free_once_its_block_ends() -> None:
    def build_twice() -> tuple[bool, bool]:
        inside = _builds_on_meta()
        has_built.set()
        wait(next_block_is_open)
        return inside, _builds_on_meta()

    accelerate, has_built, next_block_is_open = library("accelerate"), threading.Event(), threading.Event()
    with accelerate.init_empty_weights():
        helper = Task(build_twice)
        wait(has_built)
    with accelerate.init_empty_weights():
        next_block_is_open.set()
        inside, after = helper.result()
    expect(inside, "the helper missed its block")
    expect(not after, "the helper builds on meta after its block has ended")


@scenario("transformers-loading", symptom="the two models and the default have")
def load_keeps_its_dtype_beside_a_helper_that_it_does_not_wait_for() -> None:
    transformers, may_end = library("transformers"), threading.Event()
    stock_model: Any = transformers.PreTrainedModel
    keyword = "dtype" if hasattr(transformers.modeling_utils, "_get_dtype") else "torch_dtype"

    def build(kind: Any, dtype: Any) -> Any:
        return kind._from_config(transformers.BertConfig(), **{keyword: dtype})

    class Part(stock_model):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            wait(may_end)
            self.layer = torch.nn.Linear(2, 2)

    class Whole(stock_model):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.part = Task(build, Part, torch.float16)
            self.part.wait_until_inside("wait", "wait_while_parent_works")
            self.layer = torch.nn.Linear(2, 2)
            may_end.set()

    whole = build(Whole, torch.bfloat16)
    dtypes = [whole.layer.weight.dtype, whole.part.result().layer.weight.dtype, torch.get_default_dtype()]
    expect(
        dtypes == [torch.bfloat16, torch.float16, torch.float32],
        f"the two models and the default have {dtypes}",
    )
