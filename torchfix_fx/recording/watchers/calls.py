"""Hears other threads' compiled calls, only for as long as something is going on that they could meet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch

from torchfix_fx import events
from torchfix_fx.editing import Contained
from torchfix_fx.isolation import frames
from torchfix_fx.native import thread_id
from torchfix_fx.patches.dynamo import second_thread
from torchfix_fx.patches.dynamo.shapes import Frame
from torchfix_fx.recording import activities, places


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
    """Of a model's class, of a function, or else of an object's class."""
    return _model_class(subject) or getattr(
        subject if hasattr(subject, "__code__") else type(subject), "__qualname__", "?"
    )


def name_of_frame(frame: Frame) -> str:
    """Models share the code of their decorators and base classes, so code alone doesn't tell them apart."""
    code, variables = frame.f_code, frame.f_locals
    name, first = places.name_of(code), variables.get(code.co_varnames[0]) if code.co_varnames else None
    # A decorator's wrapper may take only *args.
    first = first[0] if type(first) is tuple and first else first
    if model := _model_class(variables.get("self")):
        return model if name.endswith(f"<locals>.{code.co_name}") else f"{model}.{code.co_name}"
    if code.co_filename.startswith(tuple(torch.__path__)) and (model := _model_class(variables.get("fn"))):
        return model  # Dynamo's wrapper for a module of torch's own.
    return f"{name} of {model}" if (model := _model_class(first)) else name


def _model_class(subject: object) -> str | None:
    """Only types are looked at, so none of the program's code runs."""
    subject = subject.__self__ if type(subject) is MethodType else subject
    if not issubclass(type(subject), torch.nn.Module):
        return None
    compiled = vars(subject).get("_modules", {}).get("_orig_mod")
    return type(subject if compiled is None else compiled).__qualname__
