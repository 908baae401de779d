"""One compiled flex_attention for each device and set of compile options."""

from __future__ import annotations

import copy
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.nn.attention.flex_attention import flex_attention

from torchfix_fx.isolation import frames, lock_order
from torchfix_fx.isolation.locks import Lock

Attention = Callable[..., Any]

_lock = Lock(lock_order.CACHE_GETTER, "building a compiled flex_attention")
# A list, since options such as `options={...}` can't be hashed.
_cache: list[tuple[tuple[torch.device, dict[str, Any]], Attention]] = []


def compiled_flex_attention(device: torch.device | str | int, **compile_options: Any) -> Attention:
    """Return flex_attention compiled with these torch.compile options, shared by all threads.

    Each device has its own recompile budget. A call that can't run compiled raises RuntimeError,
    because the fallback, dense attention, runs out of memory at real sizes.
    """
    if not torch.compiler.is_dynamo_compiling():
        return _cached(device, compile_options)

    def attend(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return flex_attention(*args, **kwargs)
        return _cached(device, compile_options)(*args, **kwargs)  # A graph break left us outside.

    return attend


def _cached(device: torch.device | str | int, options: dict[str, Any]) -> Attention:
    key = (_canonical(device), options)
    if (attention := _find(key)) is not None:
        return attention
    with _lock.hold():
        if (attention := _find(key)) is None:
            attention = _build(*key)
            own = {
                name: copy.copy(value) if type(value) is dict else value for name, value in options.items()
            }
            _cache.append(((key[0], own), attention))
        return attention


def _find(key: tuple[torch.device, dict[str, Any]]) -> Attention | None:
    return next((attention for known, attention in _cache if known == key), None)


def _canonical(device: torch.device | str | int) -> torch.device:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is not None:
        return device
    backend = getattr(torch, device.type, None)
    started = backend is not None and getattr(backend, "is_initialized", bool)()
    return torch.device(device.type, backend.current_device() if backend and started else 0)


def _note_on_others() -> str:
    tracer = frames.tracing_thread()
    return f" The thread {tracer} is tracing, compiling or exporting just now." if tracer else ""


def _is_being_captured() -> bool:
    """Whether this thread's compile or export is at work. On stock torch, is_compiling() may be another's."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return torch.compiler.is_compiling() and torch._guards.TracingContext.try_get() is not None


def _only_compiled(*args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise RuntimeError(
            "flex_attention was about to run uncompiled, as dense attention. Dynamo is disabled, "
            "a dispatch mode or stance bypasses it, or this device's recompile limit is used up."
            + _note_on_others()
        )
    return flex_attention(*args, **kwargs)


def _build(device: torch.device, options: dict[str, Any]) -> Attention:
    # Dynamo keeps its cache and its recompile count on the code object, and its record of dynamic
    # shapes under the code's name.
    code = _only_compiled.__code__.replace(co_name=f"flex_attention_{device.type}_{len(_cache)}")
    function = FunctionType(code, globals())

    def compile_it() -> Attention:
        return torch.compile(function, **{"fullgraph": True, **options})

    compiled = compile_it()
    errors = torch._dynamo.exc
    failures = (errors.TorchDynamoException, getattr(errors, "FailOnRecompileLimitHit", errors.Unsupported))

    def attend(*args: Any, **kwargs: Any) -> Any:
        nonlocal compiled
        if _is_being_captured():  # The enclosing compile or export captures the operator.
            return flex_attention(*args, **kwargs)
        if compiled is function:  # During an export, torch.compile returns the function as it is.
            compiled = compile_it()
        try:
            return compiled(*args, **kwargs)
        except failures as error:
            raise RuntimeError(
                f"flex_attention could not be compiled for {device}, and won't fall back to dense "
                f"attention.{_note_on_others()} {type(error).__name__}: {error}"
            ) from error

    return attend
