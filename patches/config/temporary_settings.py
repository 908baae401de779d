"""Keeps the main thread's settings right around the blocks in which torch assigns a setting and assigns it back.

Those are config.patch, which config-from-main follows, and the few that the rows at the end of this file list.

Guarantees: a block's assignments stay on their thread. One that the block doesn't undo counts as plain at its end.
Locks: none. As in torch, the state is in context variables, and so belongs to a thread or an asyncio task.
"""

import sys
from collections.abc import Callable, Container
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.editing.probe import resolve
from torchfix_fx.isolation import threads
from torchfix_fx.patches.config.writes import same

UNSET = getattr(sys.modules["torch.utils._config_module"], "_UNSET_SENTINEL", None)
# Each is told of an entry whose value, on the main thread, is meant to last.
publishers: list[Callable[[Any, object], None]] = []


class Temporary:
    """One open block. While it `takes_writes`, each setting that is assigned becomes its own, if it is in `only`."""

    def __init__(self, manager: object = None, only: Container[int] | None = None) -> None:
        self.manager, self.only, self.takes_writes = manager, only, True
        # By the entry's id: the entry, the thread's own value until then or UNSET, and the value that it saw.
        self.before: dict[int, tuple[Any, object, object]] = {}
        _open.set((*_open.get(), self))

    def take(self, entry: Any, own: object) -> None:
        values = (own, entry.env_value_default, entry.default)
        self.before.setdefault(
            id(entry), (entry, own, next((each for each in values if each is not UNSET), UNSET))
        )

    def end(self, has_restored: bool = False) -> None:
        _open.set(tuple(each for each in _open.get() if each is not self))
        # A task may have a copy of the context.
        before, self.before, self.takes_writes = (self.before, {}, False)
        for entry, own, seen in before.values():
            if not (has_restored or same(entry.user_override.get(), seen)):
                after_write(entry, own)
            elif own is UNSET and not threads.on_main_thread():
                # Or the value that torch wrote back would hide the main thread's next.
                entry.user_override.set(UNSET)


_open: ContextVar[tuple[Temporary, ...]] = ContextVar("torchfix_fx temporary settings", default=())


def opened_by(manager: object) -> Temporary | None:
    return next((each for each in reversed(_open.get()) if each.manager is manager), None)


def is_temporary(entry: object) -> bool:
    return any(id(entry) in each.before for each in _open.get())


def after_write(entry: Any, own_before: object) -> None:
    """torch has just stored a value for this thread."""
    for block in reversed(_open.get()):
        if id(entry) in block.before or (
            block.takes_writes and (block.only is None or id(entry) in block.only)
        ):
            return block.take(entry, own_before)
    if threads.on_main_thread() and (value := entry.user_override.get()) is not UNSET:
        for publish in publishers:
            publish(entry, value)


def _temporarily(only: Container[int] | None = None) -> AroundHook:
    block = Temporary(only=only)
    try:
        yield
    finally:
        block.end()


def _without_limits() -> AroundHook:
    """Programs use this block too, and may assign other settings in it."""
    entries = sys.modules["torch._dynamo.config"]._config
    return _temporarily({id(entries[name]) for name in ("recompile_limit", "accumulated_recompile_limit")})


NO_LIMITS = Target("torch._dynamo.utils:disable_cache_limit", "")
BLOCKS = {
    "config-in-dynamo": [
        Target("torch._guards:compile_context", "context"),
        Target("torch._higher_order_ops.utils:_set_compilation_env", ""),
        NO_LIMITS,
        # Programs call it to put back the value that they found.
        Target("torch:use_deterministic_algorithms"),
    ],
    "config-in-export": [
        Target("torch.export._trace:_disable_custom_triton_op_functional_decomposition", "")
    ],
}
DESCRIPTION = """A later part of config-from-main: marks the assignments of torch's own blocks as temporary.

Symptom: none on stock torch. Without this, what such a block sets on the main thread would reach other threads.
Cause: the block sets and restores settings by plain assignments.
Upstream: not a fault of torch.
Remove: with config-from-main."""


def row(name: str) -> SimpleNamespace:
    def apply(edits: Edits) -> None:
        for target in BLOCKS[name]:
            edits.surround(resolve(target.path))(
                _without_limits if target is NO_LIMITS else lambda: _temporarily()
            )

    return SimpleNamespace(__doc__=DESCRIPTION, TARGETS=BLOCKS[name], apply=apply)
