"""Gives each transformers load the classes that it has asked for, and puts the originals back after the last.

Symptom: a model is built with another load's fused or registered classes, or without its own, and the modules of
    transformers keep a replacement for good.
Cause: apply_patches, which every load enters, assigns the replacements to those modules, and then what it found.
Upstream: no report known.
Remove: when a model's constructor is handed its classes.

A module holds a real class, as on stock torch, for as long as all open blocks want the same one. Only while they
differ does it hold a dispatcher. So a thread that is in no such block can still meet a replacement.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.editing.functions import layers, parameters_of
from torchfix_fx.isolation import blocks
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.isolation.dispatchers import Dispatcher, Slot, slot_of
from torchfix_fx.native import overrides_lock

MODULE = "transformers.monkey_patching"
EFFECTS = ["While loads that overlap want different classes under one name, puts a dispatcher there."]

_open: list[_Patches] = []
_slots: dict[tuple[ModuleType, str], _ClassSlot] = {}


class _Patches(Block):
    """One block of apply_patches."""

    def __init__(self, replacement_for: Callable[[str], type | None]) -> None:
        super().__init__({_Patches: True})
        self.replacement_for = replacement_for
        self.outer: _Patches | None = blocks.find(_Patches)

    def class_in(self, slot: _ClassSlot) -> type:
        own = self.replacement_for(slot.name) if self.values else None
        return own or (self.outer.class_in(slot) if self.outer else slot.original)

    def assign(self, module: ModuleType, name: str, value: type) -> None:
        """The value is already known from the mapping, and the end of the last block puts back the original."""
        found = getattr(module, name)
        with overrides_lock:
            if (module, name) not in _slots:
                # A module's `__getattr__` may have given the class.
                vars(module).setdefault(name, found)
                _slots[module, name] = _ClassSlot(vars(module), name)
            _slots[module, name].users.add(self)
            _slots[module, name].update()

    def begin(self) -> None:
        with overrides_lock:
            super().begin()
            _open.append(self)
            for slot in list(_slots.values()):
                slot.update()

    def end(self) -> None:
        with overrides_lock:
            super().end()
            _open[:] = [each for each in _open if each is not self]
            for place, slot in list(_slots.items()):
                slot.users.discard(self)
                slot.update()
                if not slot.users:
                    del _slots[place]


class _ClassSlot(Slot):
    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        super().__init__(namespace, name)
        self.shown = self.original
        if type(self.original) is _ClassDispatcher:  # A module has imported it by name.
            self.original = slot_of(self.original).original
        self.dispatcher = _ClassDispatcher(self)

    def override(self) -> Any:
        block = blocks.find(_Patches)
        return block and block.class_in(self)

    def to_call(self, instance: object = None) -> Any:
        return self.resolve()

    def update(self) -> None:
        outer_ones = [each.outer for each in _open]
        wanted = {each.class_in(self) for each in _open if each not in outer_ones}
        if not self.users:
            self._write(self.original)
        elif (shown := wanted.pop() if len(wanted) == 1 else self.dispatcher) is not self.shown:
            self._write(shown)
            self.shown = shown


class _ClassDispatcher(Dispatcher):
    """It can also be given to isinstance, and be a base class."""

    def __getattribute__(self, name: str) -> Any:
        if name == "__mro_entries__":
            return lambda bases: (_class_of(self),)
        return getattr(_class_of(self), name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return _class_of(self)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, _class_of(self))

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, _class_of(self))

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_class_of(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_class_of(self), name)

    def __eq__(self, other: object) -> bool:
        return bool(_class_of(self) == other)

    def __hash__(self) -> int:
        return hash(_class_of(self))

    def __repr__(self) -> str:
        return repr(_class_of(self))


def _class_of(dispatcher: _ClassDispatcher) -> type:
    return slot_of(dispatcher).resolve()


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]

    def in_a_block(mapping: dict[str, type] | None) -> AroundHook:
        classes = module.get_patch_mapping() if mapping is None else dict(mapping)
        with _Patches(partial(module._find_replacement_class, mapping=classes)) as block:
            assign = edits.with_fallback(block.assign, setattr)
            yield SimpleNamespace(setattr=assign, get_patch_mapping=classes.copy)

    takes_a_mapping = parameters_of(layers(module.apply_patches)[-1])
    edits.surround(module.apply_patches, names=["setattr", "get_patch_mapping"])(
        in_a_block if takes_a_mapping else lambda: in_a_block(None)
    )


TARGETS = [
    Target(f"{MODULE}:apply_patches", "(mapping)?"),
    Target(f"{MODULE}:_find_replacement_class", "class_name, mapping"),
    Target(f"{MODULE}:get_patch_mapping", ""),
]
