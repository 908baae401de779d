"""Confines config.patch, dynamic= and torch's own temporary settings to their thread.

Symptom: a function compiles with another thread's settings; limits stay at sys.maxsize after overlapping
    torch.cond calls; a config.patch decorator fails on a second thread.
Cause: each setting has one value for the whole process.
Upstream: https://github.com/pytorch/pytorch/issues/111150, fixed in torch 2.12.
Remove: with support for torch 2.11.

A plain assignment still reaches every thread, as on stock torch, except those that made their own.
"""

import sys
from collections import UserDict
from collections.abc import Callable
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

from torchfix_fx import threads
from torchfix_fx.config_writes import ENTER, EXIT, INTERNAL, MOCK, kind_of_write, same
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

MODULE = "torch.utils._config_module"
Own = ContextVar["tuple[Any, ...] | None"]
# A thread's own value of a setting is a tuple, for speed:
# (the value, its own value before, whether a block set it, the shared value that it hides).
VALUE, BELOW, IN_BLOCK, HIDDEN = range(4)


class _OverlaidSettings(UserDict[str, Any]):
    """The settings of a module in torch 2.5, where they are a plain dict."""

    def __init__(self, shared: dict[str, Any]) -> None:
        self.data = shared
        self.own: dict[str, Own] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self.own and (own := self.own[name].get()) is not None:
            return own[VALUE]
        return self.data[name]

    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        return deepcopy(dict(self), memo)


def _overlaid_entry_class(entry_class: type) -> type:
    def read(entry: Any) -> Any:
        own = entry.own.get()
        return entry.shared if own is None else own[VALUE]

    def write(entry: Any, value: Any) -> None:
        entry.shared = value

    return type(entry_class.__name__, (entry_class,), {"user_override": property(read, write)})


class _Overlay:
    """Per-thread values on top of the shared ones. Settings that nobody overrides stay as they are."""

    def __init__(self, edits: Edits) -> None:
        self.edits, self.lock, self.active = edits, threads.new_lock(), True
        self.variables: dict[tuple[str, str], Own] = {}
        entry_class = getattr(sys.modules[MODULE], "_ConfigEntry", None)
        self.entry_class = entry_class and _overlaid_entry_class(entry_class)
        edits.on_undo(setattr, self, "active", False)

    def variable(self, config: Any, name: str) -> Own:
        if (known := self.variables.get((config.__name__, name))) is not None:
            return known
        entry = config._config[name]
        if getattr(entry, "alias", None) is not None and self.entry_class:
            return self.variable(*config._get_alias_module_and_name(entry))
        with self.lock:
            if (config.__name__, name) not in self.variables:
                self.variables[config.__name__, name] = self._overlay(config, name)
        return self.variables[config.__name__, name]

    def _overlay(self, config: Any, name: str) -> Own:
        own: Own = ContextVar(name, default=None)
        if self.entry_class:
            entry = config._config[name]
            entry.own, entry.shared = own, entry.user_override
            self.edits.on_undo(lambda: setattr(entry, "user_override", entry.shared))
            self.edits.on_undo(setattr, entry, "__class__", type(entry))
            entry.__class__ = self.entry_class
            return own
        if type(config._config) is dict:
            self.edits.on_undo(vars(config).update, {"_config": config._config})
            vars(config)["_config"] = _OverlaidSettings(config._config)
        config._config.own[name] = own
        return own

    def is_in_use(self) -> bool:
        return any(own.get() is not None for own in list(self.variables.values()))


def _open(own: Own, value: Any) -> None:
    own.set((value, own.get(), True, None))


def _close(own: Own) -> None:
    if (top := own.get()) is not None and top[IN_BLOCK]:
        own.set(top[BELOW])


def apply(edits: Edits) -> None:
    module, overlay = sys.modules[MODULE], _Overlay(edits)
    _patch_blocks(edits, module, overlay)
    _patch_assignment(edits, module.ConfigModule, overlay)
    stock_get_hash = module.ConfigModule.get_hash

    @edits.replace(module.ConfigModule, "get_hash")
    def get_hash(config: Any) -> Any:
        with overlay.lock:
            own_values = overlay.is_in_use()  # The cached hash must be of the shared values alone.
            config._is_dirty |= own_values
            digest = stock_get_hash(config)
            config._is_dirty = own_values
            return digest

    edits.append(threads.needs_own_backward, overlay.is_in_use)


def _patch_blocks(edits: Edits, module: Any, overlay: _Overlay) -> None:
    stock_patch, stock_patcher = module.ConfigModule.patch, module.ConfigModule._make_closure_patcher

    class Block(module.ContextDecorator):
        def __init__(self, config: Any, changes: dict[str, Any], stock: Any) -> None:
            self.config, self.changes, self.stock = config, changes, stock

        def __enter__(self) -> None:
            if not overlay.active:
                return self.stock.__enter__()
            for name in self.changes:
                if name not in self.config._config:
                    self.stock.__enter__()  # For torch's own error.
            for name, value in self.changes.items():
                _open(overlay.variable(self.config, name), value)

        def __exit__(self, *error: object) -> None:
            if not overlay.active:
                return self.stock.__exit__(*error)
            for name in self.changes:
                _close(overlay.variable(self.config, name))

    @edits.replace(module.ConfigModule, "patch")
    def patch(self: Any, arg1: Any = None, arg2: Any = None, **kwargs: Any) -> Any:
        stock = stock_patch(self, arg1, arg2, **kwargs)  # It checks the arguments.
        return Block(self, kwargs if arg1 is None else arg1 if arg2 is None else {arg1: arg2}, stock)

    @edits.replace(module.ConfigModule, "_make_closure_patcher")
    def make_closure_patcher(self: Any, **changes: Any) -> Callable[[], Callable[[], None]]:
        stock_change = stock_patcher(self, **changes)
        values = [(overlay.variable(self, name), value) for name, value in changes.items()]

        # These two run on every call of a function compiled with dynamic=.
        def revert() -> None:
            for own, _ in values:
                if top := own.get():
                    own.set(top[BELOW])

        def change() -> Any:
            if not overlay.active:
                return stock_change()
            for own, value in values:
                own.set((value, own.get(), True, None))
            return revert

        return change


def _patch_assignment(edits: Edits, config_class: Any, overlay: _Overlay) -> None:
    stock_set, stock_delete = config_class.__setattr__, config_class.__delattr__
    assigned_on_main: set[Own] = set()

    @edits.replace(config_class, "__setattr__")
    def set_option(config: Any, name: str, value: Any) -> None:
        if name in config._bypass_keys or not hasattr(config, name):
            return stock_set(config, name, value)
        kind, own = kind_of_write(sys._getframe(1)), overlay.variable(config, name)
        top, vars(config)["_is_dirty"] = own.get(), True
        if kind == ENTER:
            _open(own, value)
        elif kind == MOCK and top is not None:
            own.set((value, top, True, MOCK))
        elif top is not None and top[IN_BLOCK]:
            _close(own) if kind == EXIT else own.set((value, *top[BELOW:]))
        elif kind in (INTERNAL, MOCK) and top is None:
            stock_set(config, name, value)
        elif threads.on_main_thread():
            assigned_on_main.add(own)
            stock_set(config, name, value)
        else:
            hidden = getattr(config, name) if top is None else top[HIDDEN]
            # Putting the old value back, as save-and-restore code does, ends the thread's own.
            own.set(None if top is not None and same(value, hidden) else (value, None, False, hidden))
            if own not in assigned_on_main:
                stock_set(config, name, value)

    @edits.replace(config_class, "__delattr__")
    def delete_option(config: Any, name: str) -> None:
        # mock.patch.object ends with a deletion, which would hit the shared value and not the thread's.
        own = overlay.variable(config, name)
        _close(own) if (top := own.get()) and top[HIDDEN] is MOCK else stock_delete(config, name)


PATCH = Patch(
    "config-patch",
    [
        Target(f"{MODULE}:ConfigModule.__setattr__", "self, name, value"),
        Target(f"{MODULE}:ConfigModule.__delattr__", "self, name"),
        Target(f"{MODULE}:ConfigModule.patch", "self, arg1, arg2, kwargs"),
        Target(f"{MODULE}:ConfigModule._make_closure_patcher", "self, changes"),
        Target(f"{MODULE}:ConfigModule.get_hash", "self"),
        Target(f"{MODULE}:_ConfigEntry.user_override", since="2.6"),
    ],
    apply,
    until="2.12",
    requires=("autograd-thread",),
)
