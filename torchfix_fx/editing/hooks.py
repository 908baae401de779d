"""Runs a patch's generator around the body of a recompiled function, with no frame between it and its caller.

    @edits.surround(function)
    def hook(frame):              # It names the function's parameters that it wants.
        ...                       # This runs first. Returning here lets the body run, with nothing after it.
        result = yield            # The body runs. If it raises, `Failed` is raised here.
        return Return(other)      # At either point, this becomes the function's result.

A hook's parameter `every_argument` gets a dict of them all.

Guarantees: the body's exception never enters the generator, so it comes out untouched, traceback and all.
    At a fault in a patch's hook, the body runs, or its result stands, as if there were no hook.
Assumes: a hook cleans up in `finally` or `with`. If an interrupt skips its end, that runs when it is freed.
Locks: none.
"""

from __future__ import annotations

import contextlib
import functools
import typing
from collections.abc import Callable, Generator, Sequence
from typing import Any

from torchfix_fx.editing import faults

EVERY_ARGUMENT = "every_argument"


class Return(BaseException):
    """A result in place of the function's own. It is raised only to leave the function's body."""

    def __init__(self, value: object) -> None:
        self.value = value


class Failed(BaseException):
    """Tells a hook that the body has raised. Unless the hook gives a `Return`, that error goes on."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


AroundHook = Generator[Any, Any, Return | None]


class HookRun:
    """The context manager that drives a hook around one run of the body. With a `patch`, it contains faults."""

    __slots__ = ("fault", "generator", "is_waiting", "patch", "result", "work", "yielded")
    work: object  # Only watching uses it.

    def __init__(self, generator: AroundHook, patch: str | None = None) -> None:
        self.generator, self.patch, self.result, self.is_waiting = generator, patch, None, False
        self.fault = ""

    def __enter__(self) -> HookRun:
        try:
            self.yielded = next(self.generator)
            self.is_waiting = True
        except StopIteration as end:
            if end.value is not None:
                raise Return(end.value.value) from None
        except Exception as fault:
            if self.patch is None or not faults.is_ours(fault):
                raise
            self.fault = faults.describe(fault)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        result, self.result = self.result, None  # A traceback can keep the function's frame, and so this.
        try:
            if self.is_waiting:
                self.generator.send(result) if error is None else self.generator.throw(Failed(error))
            elif self.fault and error is None:  # If the body fails too, the arguments were at fault.
                faults.note(str(self.patch), self.fault)
        except StopIteration as end:
            if end.value is not None:
                raise Return(end.value.value) from None
        except Failed:
            pass
        except Exception as fault:
            if not faults.contain(self.patch, fault):
                raise


def _no_hook() -> AroundHook:
    yield from ()


def context(hook: Callable[..., AroundHook]) -> Callable[..., HookRun]:
    """In place of contextlib.contextmanager, which assigns to the exceptions that pass through it."""

    @functools.wraps(hook)
    def run(*args: Any, **kwargs: Any) -> HookRun:
        return HookRun(hook(*args, **kwargs))

    return run


def context_with_fallback(
    patch: str, ours: Callable[..., Any], stock: Callable[..., Any]
) -> Callable[..., HookRun]:
    """Both make context managers. The block runs in that of `stock` if entering that of `ours` fails."""

    def in_ours(args: tuple[Any, ...], kwargs: dict[str, Any]) -> AroundHook:
        with ours(*args, **kwargs):
            yield

    @context
    def in_either(*args: Any, **kwargs: Any) -> AroundHook:
        with (
            Hook(in_ours, patch).run([args, kwargs]) as run,
            contextlib.nullcontext() if run.is_waiting else stock(*args, **kwargs),
        ):
            yield

    return in_either


class Hook:
    """What recompiled code holds as a constant."""

    Return = Return

    def __init__(self, generator_function: Any, patch: str | None = None) -> None:
        self.generator_function, self.patch = generator_function, patch

    def run(self, arguments: Sequence[object] = ()) -> HookRun:
        try:
            return HookRun(self.generator_function(*arguments), self.patch)
        except Exception as fault:
            if not faults.contain(self.patch, fault):
                raise
        return HookRun(_no_hook())

    @staticmethod
    def keep(run: HookRun, result: Any) -> Any:
        run.result = result
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """Code that is pickled by value gets a hook that does nothing, made of the standard library alone."""
        return type, ("NoHook", (), {"run": contextlib.nullcontext, "keep": typing.cast, "Return": ()})
