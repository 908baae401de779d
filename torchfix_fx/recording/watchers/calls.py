"""Hears other threads' compiled calls, only for as long as something is going on that they could meet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchfix_fx import events
from torchfix_fx.editing import Contained
from torchfix_fx.isolation import frames
from torchfix_fx.native import thread_id
from torchfix_fx.patches.dynamo import second_thread
from torchfix_fx.recording import activities


@contextmanager
def on_others_calls(action: Callable[[], object]) -> Iterator[None]:
    mine = thread_id()

    def listener() -> None:
        with Contained(events.WATCHING):
            if thread_id() != mine and not activities.of(thread_id()):
                action()

    try:
        second_thread.listen(listener)
        yield
    finally:
        second_thread.stop_listening(listener)


def name_of_callee() -> str:
    """The compiled function that this thread is about to run."""
    wrappers = (frame for frame in frames.callers() if frames.module_of(frame) == "torch._dynamo.eval_frame")
    function = next((frame.f_locals["fn"] for frame in wrappers if "fn" in frame.f_code.co_freevars), None)
    return name_of(getattr(function, "__self__", function))


def name_of(subject: Any) -> str:
    """Of a function, or else of an object's class."""
    return subject.__qualname__ if hasattr(subject, "__code__") else type(subject).__qualname__
