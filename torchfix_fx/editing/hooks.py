"""Runs a patch's generator around the body of a recompiled function, with no frame between it and its caller.

@edits.surround(function)
def hook(frame):            # It names the function's parameters that it wants.
    ...                     # This runs first. Returning here lets the body run, with nothing after it.
    result = yield          # The body runs. What it raises is raised here.
    return Answer(other)    # At either point, this becomes the function's result.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from torchfix_fx.log import warn_once


class Answer(BaseException):
    """A result in place of the function's own. It is raised only to leave the function's body."""

    def __init__(self, value: object) -> None:
        self.value = value


Steps = Generator[None, Any, Answer | None]


class Hook:
    """What recompiled code holds as a constant."""

    Answer = Answer

    def __init__(self, generator_function: Any, only_watches: bool = False) -> None:
        self.generator_function = generator_function
        self.kind = _WatchingCall if only_watches else Call

    def call(self, *arguments: object) -> Call:
        return self.kind(self.generator_function(*arguments))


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


class _WatchingCall(Call):
    """A fault in a hook that only watches must not become the program's."""

    def __enter__(self) -> Call:
        with _logged():
            super().__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with _logged():
            super().__exit__(kind, error, traceback)


@contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_once(f"the report may be incomplete, because watching failed with {type(error).__name__}.")
