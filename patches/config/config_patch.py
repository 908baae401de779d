"""Confines config.patch, dynamic= and torch's own temporary settings to their thread.

Symptom: a function compiles with another thread's settings; limits stay at sys.maxsize after overlapping
    torch.cond calls; a config.patch decorator fails on a second thread.
Cause: each setting has one value for the whole process.
Upstream: https://github.com/pytorch/pytorch/issues/111150, fixed in torch 2.12.
Remove: with support for torch 2.11.

Each such block is a layer that only its thread sees. So do the threads that are started inside a
block of the user's. A plain assignment still reaches every thread, except those that made their own.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

from torch.utils._config_module import ContextDecorator

from torchfix_fx.editing import AroundHook, Contained, Edits, Target
from torchfix_fx.isolation import blocks, frames, threads
from torchfix_fx.native import mutex
from torchfix_fx.patches.config import layers
from torchfix_fx.patches.config.layers import Layer, Setting
from torchfix_fx.patches.config.storage import MODULE, Storage
from torchfix_fx.patches.config.writes import Kind, current_write, same

EFFECTS = ["Changes the class of a setting's entry when a block or an assignment first uses that setting."]


class _ConfigPatch(ContextDecorator):
    """What config.patch returns. Threads can be inside one at the same time."""

    def __init__(self, storage: Storage, config: Any, changes: dict[str, object], stock: Any) -> None:
        self.storage, self.config, self.changes, self.stock = storage, config, changes, stock
        self.for_user = frames.package_of(next(frames.callers())) != "torch"

    def __enter__(self) -> None:
        with Contained("config-patch"):
            if self.storage.active and all(hasattr(self.config, name) for name in self.changes):
                values: dict[Any, object] = {self: None}  # This lets `__exit__` find the layer.
                for name, value in self.changes.items():
                    values[self.storage.setting(*self.storage.target_of(self.config, name))] = value
                return Layer(values, self.for_user).begin()
        return self.stock.__enter__()  # It raises torch's own error for an unknown name.

    def __exit__(self, *error: object) -> None:
        if (layer := blocks.to_end(self)) is None:
            return self.stock.__exit__(*error)
        with Contained("config-patch"):
            layer.end()
            for name in self.changes:
                self.storage.mark_as_set(*self.storage.target_of(self.config, name))
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("patch", self.changes), (self.config,)


class _Patcher:
    """What dynamic= uses: it runs on every call of the compiled function, and returns its own undo."""

    def __init__(self, storage: Storage, config: Any, changes: dict[str, object], stock: Any) -> None:
        self.storage, self.config, self.changes, self.stock = storage, config, changes, stock
        self.values = {storage.setting(config, name): value for name, value in changes.items()}

    def __call__(self) -> Callable[[], None]:
        if not self.storage.active:
            return self.stock()
        layer = Layer(self.values.copy())
        layer.begin()
        return layer.end

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("_make_closure_patcher", **self.changes), (self.config,)


def apply(edits: Edits) -> None:
    config_class, storage = sys.modules[MODULE].ConfigModule, Storage(edits)
    stock_patch, stock_patcher = config_class.patch, config_class._make_closure_patcher
    edits.register(threads.needs_own_backward, lambda: bool(layers.in_force()))

    @edits.replace(config_class, "patch")
    def patch(self: Any, arg1: Any = None, arg2: Any = None, **kwargs: Any) -> _ConfigPatch:
        stock = stock_patch(self, arg1, arg2, **kwargs)  # It checks the arguments.
        changes = kwargs
        if arg1 is not None:
            changes = arg1 if arg2 is None else {arg1: arg2}
        return _ConfigPatch(storage, self, changes, stock)

    @edits.replace(config_class, "_make_closure_patcher")
    def make_closure_patcher(self: Any, **changes: Any) -> _Patcher:
        return _Patcher(storage, self, changes, stock_patcher(self, **changes))

    @edits.surround(config_class.__setattr__)
    def choose_layer(self: Any, name: str, value: object) -> AroundHook:
        if storage.holds(self, name):
            ending = _prepare_write(storage.setting(self, name), getattr(self, name, None), value)
            with mutex:
                yield
            if ending:
                ending.end()

    @edits.surround(config_class.__delattr__)
    def delete_own_value(self: Any, name: str) -> AroundHook:
        if storage.holds(self, name) and not threads.on_main_thread():
            setting, present = storage.setting(self, name), getattr(self, name, None)
            if layers.top(setting) is None:
                Layer({setting: present}, is_block=False, found=present).begin()
        yield

    @edits.surround(config_class.get_hash)
    def keep_cached_hash_shared(self: Any) -> AroundHook:
        with mutex:
            own_values = bool(layers.in_force())
            self._is_dirty |= own_values
            yield
            self._is_dirty = own_values


def _prepare_write(setting: Setting, present: object, value: object) -> Layer | None:
    """Open the layer that torch is about to write to, if it needs one. Returns a layer that the write ends."""
    write, top = current_write(), layers.top(setting)
    puts_back = top is not None and same(top.found, value)
    if write.kind is Kind.ENTER:
        Layer({setting: present}, write.for_user, found=present).begin()
    elif top is not None and top.is_block:
        return top if write.kind is Kind.EXIT and puts_back else None
    elif top is not None:
        return top if puts_back else None  # Save-and-restore code ends a worker's own value.
    elif write.kind is Kind.PLAIN and threads.on_main_thread():
        setting.assigned_on_main = True
    elif write.kind in (Kind.PLAIN, Kind.MOCK) and not threads.on_main_thread():
        Layer({setting: present}, is_block=False, found=present).begin()
    return None


TARGETS = [
    Target(f"{MODULE}:ConfigModule.__setattr__", "self, name, value"),
    Target(f"{MODULE}:ConfigModule.__delattr__", "self, name"),
    Target(f"{MODULE}:ConfigModule.patch", "self, arg1, arg2, kwargs"),
    Target(f"{MODULE}:ConfigModule._make_closure_patcher", "self, changes"),
    Target(f"{MODULE}:ConfigModule.get_hash", "self"),
    Target(f"{MODULE}:_ConfigEntry.user_override", since="2.6"),
]
