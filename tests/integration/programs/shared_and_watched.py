"""Overlaps pairs of calls while watched. It prints the races that were reported for each pair."""

import json
import logging
from contextlib import suppress
from functools import partial

import torch  # noqa: F401

import torchfix_fx
from torchfix_fx.check.harness import Task, beside
from torchfix_fx.check.scenarios import shared_models
from torchfix_fx.check.scenarios.shared_models import ROWS

logging.getLogger("torchfix_fx").setLevel(logging.ERROR)
torchfix_fx.watch()
model, another_model = shared_models.model_with_two_adapters(), shared_models.model_with_two_adapters()
tokenizer, pipeline = shared_models.pausing_tokenizer(), shared_models.small_pipeline()


def named(name, pause=None):
    model(ROWS, pause, adapter_names=[name] * 2)


def call(pause=None):
    model(ROWS, pause)


def switch(name):
    model.set_adapter(name)


def disabled(pause):
    with model.disable_adapter():
        Task(model, ROWS).result()
        pause()


def switch_and_call(pause):
    model.set_adapter("one")
    pause()
    model(ROWS)


def encode(pause=bool, **options):
    tokenizer.here.pause = pause
    tokenizer("word word word", **options)


def draw(some_pipeline, pause=bool):
    with suppress(IndexError):
        some_pipeline(3, 1.0, pause)


def races():
    return [each for each in torchfix_fx.report()["findings"] if each["group"] == "race"]


PAIRS = {
    "other adapter names": (partial(named, "one"), partial(named, "two")),
    "the same adapter names": (partial(named, "one"), partial(named, "one")),
    "another model": (partial(named, "one"), partial(another_model, ROWS)),
    "a call beside a disabled block": (disabled, call),
    "a disabled block and its helper": (disabled, bool),
    "a switch during a call": (call, partial(switch, "two")),
    "a switch before a call": (switch_and_call, partial(switch, "two")),
    "other tokenizer options": (encode, partial(encode, truncation=True, max_length=2)),
    "the same tokenizer options": (encode, encode),
    "one pipeline": (partial(draw, pipeline), partial(draw, pipeline)),
    "one scheduler": (partial(draw, pipeline), partial(draw, type(pipeline)(pipeline.scheduler))),
}
reported = {}
for name, (first, second) in PAIRS.items():
    before = races()
    with beside(first):
        other = Task(second)
        other.wait_until_inside("wait")
    other.thread.join(60)
    if new := [each for each in races() if each not in before]:
        reported[name] = [each["kind"] for each in new]
        assert all(
            each["thread"] != each["other_thread"] and "/peft/" not in str(each["place"]) for each in new
        ), new
assert not torchfix_fx.report()["failed_patches"]
print(json.dumps(reported))
