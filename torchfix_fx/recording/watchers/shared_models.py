"""Watches calls that overlap on one peft model, fast tokenizer or diffusers pipeline.

It has a watcher for each library, since each waits for another import. What a patch has cured is not reported.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.engine import lifecycle
from torchfix_fx.isolation import blocks, frames
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.native import ThreadLocal, mutex
from torchfix_fx.patches.libraries import diffusers_pipelines, fast_tokenizers, peft_adapters
from torchfix_fx.patches.libraries.subclasses import around_methods
from torchfix_fx.recording import activities, journal, places
from torchfix_fx.recording.activities import Activity

LIBRARIES = ("peft", "transformers", "diffusers")
# The options of a call that a fast tokenizer stores.
STORED_OPTIONS = (
    *("padding_strategy", "truncation_strategy", "max_length", "stride"),
    *("pad_to_multiple_of", "padding_side", "split_special_tokens"),
)
ACTIVE = "the active adapter"


def _callers_line() -> str | None:
    own = (each for each in frames.callers() if frames.package_of(each) not in LIBRARIES)
    frame = next(filter(places.is_users, own), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None


class _Use(Block):
    """A call or a block that needs some objects to be in the state `wants`. None is a state of its own."""

    def __init__(self, description: str, objects: Iterable[object], wants: object = None) -> None:
        super().__init__({(_Use, id(each)): True for each in objects})
        self.activity, self.wants = Activity("", description, _callers_line()), wants

    def rivals(self) -> list[_Use]:
        """Other threads' uses of the same objects, apart from those that this thread is a helper of."""
        others = [each for each in blocks.of_all_threads() if type(each) is _Use and not each.is_seen_here()]
        return [each for each in others if any(key in each.values for key in self.values)]

    def watch(self, kind: str, is_cured: bool = False) -> AroundHook:
        if any(map(blocks.find, self.values)):
            return None  # It is a part of another use.
        try:
            with mutex:
                self.begin()
                rivals = [each for each in self.rivals() if self.wants is None or each.wants != self.wants]
            if rivals and not is_cured:
                self.report(kind, rivals[0].activity)
            yield
        finally:
            self.end()

    def report(self, kind: str, other: Activity) -> None:
        activities.note_overlap(kind, f"began {self.activity.description}", other, self.activity.place)


class _Switches:
    """The calls of set_adapter on one model."""

    def __init__(self) -> None:
        self.latest: tuple[str, Activity] | None = None
        # Its `expected` is what the thread has switched to, until its next call of the model.
        self.own = ThreadLocal()


_switches = weakref.WeakKeyDictionary[Any, _Switches]()


def _adapters_are_confined(model: Any) -> bool:
    return "peft-adapters" in lifecycle.applied and peft_adapters.can_confine(model)


def _watch_call(self: Any, kwargs: dict[str, Any]) -> AroundHook:
    names = kwargs.get("adapter_names")
    wants = ACTIVE if names is None else f"adapter_names={list(names)}"
    use = _Use(f"calling a {type(self).__name__} with {wants}", [self], wants)
    if (switches := _switches.get(self)) and switches.latest and names is None:
        latest, switch = switches.latest
        if vars(switches.own).pop("expected", latest) != latest:
            message = (
                f"chose an adapter, and before it called the model {switch.thread_name} chose {latest!r}"
            )
            other: dict[str, Any] = {"other_thread": switch.thread_name, "other_place": switch.place}
            journal.add(journal.finding("adapter-switched", message, use.activity.place, **other))
    yield from use.watch("shared-adapters", _adapters_are_confined(self))


def _watch_disabling(self: Any) -> AroundHook:
    use = _Use(f"using a {type(self).__name__} with its adapters disabled", [self])
    yield from use.watch("shared-adapters", _adapters_are_confined(self))


def _watch_switch(self: Any, adapter_name: str) -> AroundHook:
    before, use = self.active_adapter, _Use(f"switching to the adapter {adapter_name!r}", [self])
    yield
    switches = _switches.setdefault(self, _Switches())
    switches.latest, switches.own.expected = (adapter_name, use.activity), adapter_name
    disturbed = [each for each in use.rivals() if each.wants == ACTIVE]
    if disturbed and adapter_name != before:
        use.report("adapter-switched", disturbed[0].activity)


def _watch_tokenizer(tokenizer: object, options: dict[str, Any]) -> AroundHook:
    backend = fast_tokenizers.backend_of(tokenizer)
    if backend is not None and "fast-tokenizers" not in lifecycle.applied:
        stored = {name: getattr(options.get(name), "value", options.get(name)) for name in STORED_OPTIONS}
        stored = {name: value for name, value in stored.items() if value}
        shown = ", ".join(f"{name}={value}" for name, value in stored.items())
        use = _Use(f"calling a {type(tokenizer).__name__} with {shown}", [backend], stored)
        yield from use.watch("shared-tokenizer")


def _watch_pipeline(pipeline: object, options: dict[str, Any]) -> AroundHook:
    if "diffusers-pipelines" not in lifecycle.applied:
        shared = [pipeline, *diffusers_pipelines.steppers_of(pipeline).values()]
        yield from _Use(f"calling a {type(pipeline).__name__}", shared).watch("shared-pipeline")


def _watch_adapters(edits: Edits) -> None:
    model = sys.modules[peft_adapters.MODEL].PeftModel
    edits.surround(model._enable_peft_forward_hooks)(_watch_call)
    edits.surround(model.disable_adapter)(_watch_disabling)
    edits.surround(model.set_adapter)(_watch_switch)


def _watch_tokenizers(edits: Edits) -> None:
    base = sys.modules[fast_tokenizers.MODULE].PreTrainedTokenizerBase
    around_methods(edits, base, fast_tokenizers.ENCODERS, _watch_tokenizer)


def _watch_pipelines(edits: Edits) -> None:
    base = sys.modules[diffusers_pipelines.MODULE].DiffusionPipeline
    around_methods(edits, base, ["__call__"], _watch_pipeline)


ROWS = {
    "watch-adapters": (_watch_adapters, Target(f"{peft_adapters.MODEL}:PeftModel")),
    "watch-tokenizers": (_watch_tokenizers, Target(f"{fast_tokenizers.MODULE}:PreTrainedTokenizerBase")),
    "watch-pipelines": (_watch_pipelines, Target(f"{diffusers_pipelines.MODULE}:DiffusionPipeline")),
}


def row(name: str) -> SimpleNamespace:
    apply, target = ROWS[name]
    return SimpleNamespace(TARGETS=[target], apply=apply)
