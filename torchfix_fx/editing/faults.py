"""Keeps an exception in a patch's own code from becoming the program's.

Guarantees: the call that met the fault goes on as on stock torch. The patch's first fault is logged and kept, and the
    patch stays on for later calls.
Assumes: an exception is the program's if it came through torch's own function, `for_the_program`, a signal handler
    or a debugger, or if another thread sent it. KeyboardInterrupt and those of _ALWAYS_THE_PROGRAMS always are.
Locks: none.
Not handled: the accessors through which torch reaches a per-thread value or a dispatcher. They hold the state itself,
    so there is no stock path to fall back on.
"""

from __future__ import annotations

import functools
import inspect
import opcode
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torchfix_fx import events
from torchfix_fx.editing.functions import layers
from torchfix_fx.log import warn_once


class Failure(NamedTuple):
    reason: str
    at: float  # Seconds since the epoch.


_ALWAYS_THE_PROGRAMS = (RecursionError, MemoryError, TimeoutError)
failures: dict[str, Failure] = {}  # By patch.


def for_the_program(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call something whose exceptions the program has to get."""
    return function(*args, **kwargs)


def is_ours(error: BaseException | None, stock: object = None) -> bool:
    """`stock` is the function that the failing code stood in for."""
    if not isinstance(error, Exception) or isinstance(error, _ALWAYS_THE_PROGRAMS) or _was_sent(error):
        return False
    return not (_runs_any(_frames_of(error), (for_the_program, *layers(stock))) or is_interruption(error))


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler or a debugger raised it. Dynamo's wrappers of an error keep its traceback."""
    frames = _frames_of(error)
    return (
        not isinstance(error, Exception)
        or isinstance(error, TimeoutError)
        or any(map(_has_interrupted, frames[1:], frames))
        or _runs_any(frames, _signal_handlers())
        or type(error).__module__ == "bdb"  # A debugger's quit. Under sys.monitoring it is handed no frame.
    )


def _frames_of(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _signal_handlers() -> Iterator[object]:
    for handler in map(signal.getsignal, signal.valid_signals()):
        yield from (handler, getattr(handler, "func", None), type(handler).__call__)


def _runs_any(frames: list[FrameType], functions: Iterable[object]) -> bool:
    codes = {id(getattr(each, "__code__", None)) for each in functions}
    return any(id(frame.f_code) in codes for frame in frames)


def _was_sent(error: Exception) -> bool:
    """With PyThreadState_SetAsyncExc, which takes a class. No `raise` is then where the traceback ends.

    Nor is there one for an error from C. But for our mistakes, that is of a built-in class and has a message.
    """
    last: Any = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    if last.tb_frame.f_code.co_code[last.tb_lasti] == opcode.opmap["RAISE_VARARGS"]:
        return False
    return type(error).__module__ != "builtins" or not (error.args or isinstance(error, StopIteration))


def _has_interrupted(frame: FrameType, caller: FrameType) -> bool:
    """Python hands a signal handler, or a trace function, the frame that it interrupts."""
    names, more, _, values = inspect.getargvalues(frame)
    rest = values.get(more or "")
    return any(each is caller for each in (*map(values.get, names), *(rest if type(rest) is tuple else ())))


def describe(error: BaseException) -> str:
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    return f"{traceback.format_exception_only(error)[0].strip()} at {frame.f_code.co_filename}:{line}"


def note(patch: str, reason: str) -> None:
    first = failures.setdefault(patch, Failure(reason, time.time()))
    warn_once(
        f"{patch} failed with {first.reason}, and the program went on as on stock torch. "
        "This is a fault of torchfix-fx: please report it."
    )


def contain(patch: str | None, error: BaseException) -> bool:
    """Note the error if it is the patch's fault, and return whether it is."""
    if patch is None or not is_ours(error):
        return False
    note(patch, describe(error))
    return True


class Contained:
    """`with Contained(patch):` skips the rest of its body at a fault of ours."""

    def __init__(self, patch: str) -> None:
        self.patch = patch

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: Any, _: object) -> bool:
        return error is not None and contain(self.patch, error)


def nothing(*args: object, **kwargs: object) -> None:
    """What stock torch does in place of a callback of ours."""


def with_fallback(patch: str, ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """`ours`, or `stock` if that fails. If `stock` can't be repeated, `ours` has to call it last."""

    def call(*args: Any, **kwargs: Any) -> Any:
        use = events.on_use and events.on_use(patch)
        try:
            try:
                return ours(*args, **kwargs)
            except Exception as error:
                if not is_ours(error, stock):
                    raise
                reason = describe(error)
            result = stock(*args, **kwargs)  # If this fails too, the arguments were at fault.
            note(patch, reason)
            return result
        finally:
            # An exception leads to this frame, and they may lead back to the exception.
            del args, kwargs, use

    vars(call)["_torchfix_fx_stand_in"] = ours
    return functools.update_wrapper(call, stock, updated=())


def stand_in_of(value: object) -> Any:
    """The patch's own function inside what `with_fallback` has made. Anything else is returned as it is."""
    return getattr(value, "__dict__", {}).get("_torchfix_fx_stand_in", value)
