"""A block ends wherever its exit runs, and puts back what it found."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.fx import traceback

from torchfix_fx.check.harness import (
    WAIT_SECONDS,
    Backend,
    Task,
    expect,
    expect_close,
    library,
    needs,
    scenario,
    wait,
)
from torchfix_fx.check.scenarios.activities import X
from torchfix_fx.check.scenarios.loading import diffusers_model_class

GROUP = "harmless"


def _ends_on_another_thread(
    block: Callable[[], AbstractContextManager[object]], is_in_force: Callable[[], bool]
) -> None:
    """One thread takes a generator into the block, and another takes it out, as a streaming server would."""

    def stream() -> Iterator[bool]:
        with block():
            yield is_in_force()
        yield is_in_force()

    steps, entering, leaving = stream(), ThreadPoolExecutor(1), ThreadPoolExecutor(1)
    expect(entering.submit(steps.__next__).result(WAIT_SECONDS), "the block has no effect")
    expect(not leaving.submit(steps.__next__).result(WAIT_SECONDS), "the generator is still in the block")
    for role, pool in (("entered", entering), ("left", leaving)):
        expect(not pool.submit(is_in_force).result(WAIT_SECONDS), f"it lasts on the thread that {role} it")
    expect(not is_in_force(), "it lasts on the main thread")


def _builds_on_meta() -> bool:
    return bool(torch.nn.Linear(4, 4).weight.is_meta)


def _forbids_graph_breaks() -> bool:
    def in_two_graphs(x: Any) -> Any:
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    backend = Backend()  # A new one, so that no earlier compile is used.
    try:
        expect_close(torch.compile(in_two_graphs, backend=backend)(X), X.sin().cos())
    except torch._dynamo.exc.Unsupported:
        return True
    backend.expect(compiles=2, runs=2)
    return False


@scenario()
def empty_weights_end_on_another_thread() -> None:
    _ends_on_another_thread(library("accelerate").init_empty_weights, _builds_on_meta)


@scenario()
def annotation_ends_on_another_thread() -> None:
    def is_annotating() -> bool:
        return "part" in traceback.get_current_meta().get("custom", {})

    needs(hasattr(traceback, "annotate"), "annotate")
    _ends_on_another_thread(partial(traceback.annotate, {"part": "encoder"}), is_annotating)


@scenario()
def preserve_node_meta_ends_on_another_thread() -> None:
    _ends_on_another_thread(traceback.preserve_node_meta, traceback.has_preserved_node_meta)


@scenario()
def error_on_graph_break_ends_on_another_thread() -> None:
    needs(hasattr(torch._dynamo, "error_on_graph_break"), "error_on_graph_break")
    _ends_on_another_thread(partial(torch._dynamo.error_on_graph_break, True), _forbids_graph_breaks)


@scenario()
def error_on_graph_break_ends_for_its_helper() -> None:
    needs(hasattr(torch._dynamo, "error_on_graph_break"), "error_on_graph_break")

    def compile_twice() -> tuple[bool, bool]:
        inside = _forbids_graph_breaks()
        has_compiled.set()
        wait(has_ended)
        return inside, _forbids_graph_breaks()

    has_compiled, has_ended = threading.Event(), threading.Event()
    with torch._dynamo.error_on_graph_break(True):
        helper = Task(compile_twice)
        wait(has_compiled)
    has_ended.set()
    inside, after = helper.result()
    expect(not after, "the helper can't break a graph after the block")
    expect(inside, "the helper missed the block")


@scenario()
def nested_build_puts_back_the_dtype_that_it_found() -> None:
    transformers = library("transformers")
    base: Any = transformers.PreTrainedModel

    class Classifier(base):
        config_class = transformers.GPT2Config

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            requested = torch.get_default_dtype()
            torch.set_default_dtype(torch.float64)
            self.body = transformers.GPT2Model._from_config(config, torch_dtype=torch.float32)
            defaults.append(torch.get_default_dtype())
            torch.set_default_dtype(requested)
            self.post_init()

    defaults: list[object] = []
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, n_positions=4, vocab_size=4)
    with tempfile.TemporaryDirectory() as folder:
        Classifier(config).save_pretrained(folder)
        Classifier.from_pretrained(folder, torch_dtype=torch.bfloat16)
    expect(defaults == [torch.float64] * 2, f"after the inner build the defaults were {defaults}")
    expect(torch.get_default_dtype() == torch.float32, f"the default is left at {torch.get_default_dtype()}")


def _load_between_swaps_of_an_initialiser(load: Callable[[], object]) -> None:
    """These loads end by assigning the initialisers that their library saved when it was imported."""

    def skip(*args: object, **kwargs: object) -> None:
        skipped.append(args)

    def stream_after_a_load() -> Any:
        torch.manual_seed(0)
        load()
        return torch.get_rng_state()

    skipped: list[object] = []
    original, expected = torch.nn.init.kaiming_uniform_, stream_after_a_load()
    torch.nn.init.kaiming_uniform_ = skip
    load()
    skipped.clear()
    Task(torch.nn.Linear, 4, 4).result()
    expect(not skipped, "another thread still has the initialiser that the load replaced")
    torch.nn.init.kaiming_uniform_ = original
    expect(torch.equal(stream_after_a_load(), expected), "a later load initialises its weights")


@scenario()
def transformers_load_between_swaps_of_an_initialiser() -> None:
    transformers = library("transformers")
    needs(transformers.__version__.startswith("4."), "transformers 4")
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, n_positions=4, vocab_size=4)
    model = transformers.GPT2ForSequenceClassification(config)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        _load_between_swaps_of_an_initialiser(partial(model.from_pretrained, folder))


@scenario()
def diffusers_load_between_swaps_of_an_initialiser() -> None:
    kind = diffusers_model_class()
    with tempfile.TemporaryDirectory() as folder:
        kind().save_pretrained(folder)
        _load_between_swaps_of_an_initialiser(partial(kind.from_pretrained, folder, low_cpu_mem_usage=False))
