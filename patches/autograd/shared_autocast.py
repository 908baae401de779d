"""Puts each thread back in its own precision after a function that is decorated with autocast.

Symptom: after a function with @torch.autocast(...), a float32 thread silently goes on in bfloat16, or the reverse.
Cause: the precision is per thread, but the value to restore is kept on the one autocast object.
Upstream: no report known.
Remove: when autocast keeps the precision to restore per thread.

Only the decorator is edited. A hook in autocast's own methods would double the cost of every `with` block.
"""

from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation.shared_managers import OwnSetting


def read_precision(manager: Any) -> tuple[bool, Any, bool]:
    device = manager.device
    return (
        torch.is_autocast_enabled(device),
        torch.get_autocast_dtype(device),
        torch.is_autocast_cache_enabled(),
    )


def _write_precision(manager: Any, saved: tuple[bool, Any, bool]) -> None:
    enabled, dtype, uses_cache = saved
    torch.set_autocast_enabled(manager.device, enabled)
    torch.set_autocast_dtype(manager.device, dtype)
    torch.set_autocast_cache_enabled(uses_cache)


precision = OwnSetting(read_precision, _write_precision)


def _restore_own_precision(autocast_instance: Any) -> AroundHook:
    # A subclass with an exit of its own may restore something else.
    if not type(autocast_instance).__exit__.__module__.startswith("torch."):
        return None
    precision.save(autocast_instance)
    try:
        yield
    finally:
        precision.restore(autocast_instance)


def apply(edits: Edits) -> None:
    module = torch.amp.autocast_mode
    edits.surround_in_decorator(
        module.autocast_decorator, "autocast_instance", module.autocast, _restore_own_precision
    )


TARGETS = [
    Target("torch.amp.autocast_mode:autocast_decorator", "autocast_instance, func"),
    Target("torch.amp.autocast_mode:autocast.__enter__"),
    Target("torch.amp.autocast_mode:autocast.__exit__"),
]
