"""Turns the assignments of code that patches a module or class, and later restores it, into covers."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torchfix_fx.editing.hooks import Steps
from torchfix_fx.isolation.stand_ins import (
    Cover,
    Owner,
    StandIn,
    finishing_cleanup,
    lock,
    new_slot,
    open_slots,
    original_of,
    own,
    seen,
)


class Covering:
    """Takes the place of a module or class in code that patches it by assignment, and later restores it."""

    def __init__(self, target: ModuleType | type) -> None:
        vars(self).update(_target=target, _owner=target if isinstance(target, type) else vars(target))

    def __getattr__(self, name: str) -> Any:
        return seen(getattr(self._target, name))

    def __setattr__(self, name: str, value: Any) -> None:
        assign(self._owner, name, value)


def assign(owner: Owner, name: str, value: Any) -> None:
    """Cover a slot for this thread. Assigning a value that lies beneath takes off the covers above it."""
    with lock:
        slot = open_slots(owner).get(name) or new_slot(owner, name)
        mine = [cover for cover in slot.covers if cover.viewer is own.viewer]
        beneath = [seen(slot.original), *(cover.replacement for cover in mine[:-1])]
        if type(value) is StandIn:  # It was saved during some cover, and meant the original.
            value = original_of(value)
        depths = [depth for depth, each in enumerate(beneath) if each is value]
        if not depths:
            Cover(owner, name, value).patch()
        for cover in mine[depths[-1] :] if depths else ():
            cover.revert()


def set_attribute(target: ModuleType | type, name: str, value: object) -> None:
    """Takes the place of setattr."""
    setattr(Covering(target), name, value)


def get_attribute(*arguments: Any) -> object:
    """Takes the place of getattr."""
    return seen(getattr(*arguments))


def finish_cleanup() -> Steps:
    """The hook to surround such code with."""
    with finishing_cleanup():
        yield
