"""Runs a patch's generator around the body of a recompiled function, with no frame between it and its caller.

@edits.surround(function)
def hook(frame):            # It names the function's parameters that it wants.
    ...                     # This runs first. Returning here lets the body run, with nothing after it.
    result = yield          # The body runs. What it raises is raised here.
    return Answer(other)    # At either point, this becomes the function's result.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from types import TracebackType
from typing import Any


class Answer(BaseException):
    """A result in place of the function's own. It is raised only to leave the function's body."""

    def __init__(self, value: object) -> None:
        self.value = value


Steps = Generator[None, Any, Answer | None]


class Hook:
    """What recompiled code holds as a constant."""

    Answer = Answer

    def __init__(self, generator_function: Callable[..., Steps]) -> None:
        self.generator_function = generator_function

    def call(self, *arguments: object) -> Call:
        return Call(self.generator_function(*arguments))


class Call:
    """The context manager around one run of the body."""

    __slots__ = ("result", "steps", "waiting")

    def __init__(self, steps: Steps) -> None:
        self.steps, self.result, self.waiting = steps, None, False

    def __enter__(self) -> Call:
        try:
            next(self.steps)
            self.waiting = True
        except StopIteration as end:
            if end.value is not None:
                raise Answer(end.value.value) from None
        return self

    def keep(self, result: Any) -> Any:
        self.result = result
        return result

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self.waiting:
            return
        try:
            if error is None:
                self.steps.send(self.result)
            else:
                self.steps.throw(error)
        except StopIteration as end:
            if end.value is not None:
                raise Answer(end.value.value) from None
        except BaseException as raised:
            # A generator turns a StopIteration that passes through it into a RuntimeError.
            passed_through = raised is error or (
                isinstance(error, StopIteration) and raised.__cause__ is error
            )
            if not passed_through:
                raise
        if error is not None:
            error.__traceback__ = traceback
