"""The blocks that override functions, through the dispatchers of dispatchers.py.

Guarantees: ending one takes off all of its overrides, also those that an interrupt kept its own cleanup from.
Locks: the overrides' lock, for each change.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, mentions
from torchfix_fx.errors import StandDown
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.isolation.dispatchers import Owner, Slot, original_of, real_namespace, resolve, slot_at
from torchfix_fx.native import overrides_lock


class Overrides(Block):
    """Its values are the replacement for each slot."""

    def put(self, owner: Owner, name: str, replacement: object) -> Slot:
        with overrides_lock:
            slot = slot_at(real_namespace(owner), name)
            self.begin()
            self.values[slot] = resolve(replacement)
            if not slot.users:
                slot.open()
            slot.users.add(self)
        return slot

    def drop(self, slot: Slot) -> None:
        with overrides_lock:
            if slot in self.values:
                slot.users.discard(self)
                if not slot.users:
                    slot.close()
                del self.values[slot]

    def end(self) -> None:
        for slot in reversed(list(self.values)):
            self.drop(slot)
        super().end()


class _Swaps(Overrides):
    """The block of a context manager that swaps functions by assignment, and assigns again to put them back."""

    def __init__(self) -> None:
        super().__init__()
        self.swapped: dict[tuple[int, str], tuple[Slot, object]] = {}  # Each with what the block found there.
        self.left_changed: set[Slot] = set()

    def assign(self, target: ModuleType | type, name: str, value: object) -> None:
        owner = target if isinstance(target, type) else real_namespace(vars(target))
        with overrides_lock:
            if (id(owner), name) not in self.swapped:
                found = slot_at(owner, name).resolve()
                slot = self.put(owner, name, value)
                self.swapped[id(owner), name], slot.is_often_swapped = (slot, found), True
                return
            slot, found = self.swapped[id(owner), name]
            self.values[slot] = value = original_of(value)  # A dispatcher was saved during some override.
            (self.left_changed.discard if value is found else self.left_changed.add)(slot)

    def end(self) -> None:
        """Some libraries put back what they saved at import, and not what they found. That outlasts the block."""
        with overrides_lock:
            for slot in self.left_changed & self.values.keys():
                outer = [block for block in self.home if block is not self and slot in block.values]
                if outer:
                    outer[-1].values[slot] = self.values[slot]
                else:
                    slot.before = slot.original = self.values[slot]
            self.swapped.clear()
            super().end()


class _Swappable:
    """Takes the place of a module or a class in such a context manager."""

    def __init__(self, target: ModuleType | type, assign: Callable[..., None]) -> None:
        vars(self).update(_target=target, _assign=partial(assign, target))

    def __getattr__(self, name: str) -> Any:
        return _get_attribute(self._target, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._assign(name, value)


def _get_attribute(*arguments: Any) -> object:
    return resolve(getattr(*arguments))


def confine_swaps(edits: Edits, manager: object, targets: Mapping[str, ModuleType | type]) -> None:
    """Show what a context manager swaps only to its block. It does so with setattr, or through these names."""
    names = [name for name in ("setattr", "getattr", *targets) if mentions(manager, name)]
    if not names:
        raise StandDown(f"{manager} doesn't swap functions in a way that is known")

    @edits.surround(manager, names=names)
    def in_a_block() -> AroundHook:
        with _Swaps() as swaps:
            assign = edits.with_fallback(swaps.assign, setattr)
            swappable = {name.replace(".", "_"): _Swappable(each, assign) for name, each in targets.items()}
            yield SimpleNamespace(setattr=assign, getattr=_get_attribute, **swappable)
