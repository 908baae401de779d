"""Lets a setting assigned on the main thread reach every thread that has not made its own.

Symptom: recompile_limit = 64 at start-up has no effect on worker threads, whose ninth shape runs eagerly.
Cause: from torch 2.12 an assignment is stored in a ContextVar.
Upstream: https://github.com/pytorch/pytorch/issues/186537
Remove: when torch shares plain assignments again.

The value is stored as the setting's environment default: torch reads that next, so reads cost no more.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import SET, Edits
from torchfix_fx.editing.hooks import Steps
from torchfix_fx.isolation import threads
from torchfix_fx.patches.config.writes import Kind, current_write

MODULE = "torch.utils._config_module"
EFFECTS = [
    "Stores what the main thread assigns to a setting, and each list, set and dict, as that setting's default."
]
UNSET = getattr(sys.modules[MODULE], "_UNSET_SENTINEL", None)


class _Block(NamedTuple):
    """A setting that an open block has changed."""

    entry: object
    before: object  # The thread's own value until then, or UNSET.
    manager: object = None  # Set if the block ends without an assignment.


_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("blocks", default=())


def _is_in_block(entry: object) -> bool:
    return any(block.entry is entry for block in _blocks.get())


class _Shared:
    """What the main thread has published."""

    def __init__(self, edits: Edits) -> None:
        self.edits = edits
        self.stock_defaults: dict[int, object] = {}  # By the entry's id.
        self.version = 0

    def publish(self, entry: Any, value: object) -> None:
        if id(entry) not in self.stock_defaults:
            self.stock_defaults[id(entry)] = entry.env_value_default
            self.edits.note("", SET, partial(setattr, entry, "env_value_default", entry.env_value_default))
        entry.env_value_default = value
        self.version += 1

    def withdraw(self, entry: Any) -> None:
        self.publish(entry, self.stock_defaults.get(id(entry), entry.env_value_default))

    def adopt(self, config: Any) -> None:
        """Share what was assigned before activation, and the containers that people change in place."""
        for entry in config._config.values():
            if (own := entry.user_override.get()) is not UNSET and threads.on_main_thread():
                self.publish(entry, own)
            elif type(entry.default) in (list, set, dict) and entry.env_value_default is UNSET:
                container = deepcopy(entry.default)
                if container == entry.default:  # Otherwise torch would take it for a changed setting.
                    self.publish(entry, container)


def _after_write(shared: _Shared, entry: Any, before: object, value: object) -> None:
    """torch has just stored the value for this thread, whose own value was `before`."""
    kind, blocks, on_main = current_write().kind, _blocks.get(), threads.on_main_thread()
    block = next((each for each in reversed(blocks) if each.entry is entry), None)
    inherited = entry.default if entry.env_value_default is UNSET else entry.env_value_default
    # torch restores the value that it saw. On a worker, that would shut out the main thread's next one.
    if kind is Kind.ENTER:
        _blocks.set((*blocks, _Block(entry, before)))
    elif kind is Kind.EXIT and block is not None:
        _blocks.set(tuple(each for each in blocks if each is not block))
        if not on_main and block.before is UNSET:
            entry.user_override.set(UNSET)
    elif kind is Kind.INTERNAL and before is UNSET and value is inherited:
        if not on_main:
            entry.user_override.set(UNSET)
    elif on_main and block is None:
        acted_out = kind is Kind.INTERNAL and threads.is_compiling_here()  # Dynamo is tracing a block.
        if not acted_out and value is not UNSET:
            shared.publish(entry, value)


def apply(edits: Edits) -> None:
    module, shared = sys.modules[MODULE], _Shared(edits)

    def publish(self: Any, name: str, value: object) -> Steps:
        entry = self._config.get(name)
        if entry is not None and entry.alias is None:  # An alias comes back here with its target.
            before = entry.user_override.get()
            yield
            _after_write(shared, entry, before, value)

    edits.surround(module.ConfigModule.__setattr__)(publish)
    if hasattr(module, "_ImplicationConfigModule"):
        _follow_implying_modules(edits, module, publish)
    if hasattr(module.ConfigModule, "_restore_user_overrides"):
        _follow_restores(edits, module, shared)

    @edits.surround(module.ConfigModule.__delattr__)
    def withdraw(self: Any, name: str) -> Steps:
        yield
        entry = self._config[name]
        if threads.on_main_thread() and not _is_in_block(entry):
            shared.withdraw(entry)

    stock_install = module.install_config_module

    @edits.replace(module, "install_config_module")
    def install_config_module(config: Any) -> None:
        stock_install(config)
        shared.adopt(config)

    for config in list(sys.modules.values()):
        if issubclass(type(config), module.ConfigModule):
            shared.adopt(config)
    for reader in ("_get_dict", "get_hash"):
        _refresh_before(edits, module.ConfigModule, reader, shared)


def _follow_implying_modules(edits: Edits, module: Any, publish: Callable[..., Steps]) -> None:
    """From torch 2.15, a module in which one setting implies others, such as Inductor's, stores values its own way."""

    @edits.surround(module._ImplicationConfigModule.__setattr__)
    def publish_source(self: Any, name: str, value: object) -> Steps:
        if name in self._implication_sources:
            yield from publish(self, name, value)

    @edits.surround(module._ImplicationConfigPatch.__enter__)
    def open_block(self: Any) -> Steps:
        yield
        targets, modules = self.config._resolve_patch_changes(self.changes)
        opened = (_Block(owner._config[name], None, self) for owner, name, _ in targets if owner in modules)
        _blocks.set((*_blocks.get(), *opened))

    @edits.surround(module._ImplicationConfigPatch.__exit__)
    def close_block(self: Any) -> Steps:
        if len(self._prior.get()) == 1:  # It isn't nested in itself.
            _blocks.set(tuple(each for each in _blocks.get() if each.manager is not self))
        yield


def _follow_restores(edits: Edits, module: Any, shared: _Shared) -> None:
    @edits.surround(module.ConfigModule._restore_user_overrides)
    def take_back(self: Any, saved: dict[str, object]) -> Steps:
        for name, value in saved.items() if threads.on_main_thread() else ():
            entry = self._config[name]
            if entry.user_override.get() is entry.env_value_default is not UNSET:  # It was published.
                shared.withdraw(entry)
                if value is not UNSET and not _is_in_block(entry):
                    shared.publish(entry, value)
        yield


def _refresh_before(edits: Edits, config_class: Any, reader: str, shared: _Shared) -> None:
    """Cache keys come from per-thread caches, which only a thread's own writes mark as stale."""
    stock_read = getattr(config_class, reader)
    seen: ContextVar[dict[str, int]] = ContextVar("seen")

    @edits.replace(config_class, reader)
    def read(config: Any, *args: Any, **kwargs: Any) -> object:
        versions = seen.get({})
        if "_hash_dirty_var" not in vars(config):
            config._is_dirty = True  # torch 2.12 has one cached hash for all threads.
        elif versions.get(config.__name__) != shared.version:
            seen.set({**versions, config.__name__: shared.version})
            config._hash_dirty_var.set(True)
            config._get_dict_dirty_keys_var.set(None)
        return stock_read(config, *args, **kwargs)


TARGETS = [
    Target(f"{MODULE}:ConfigModule.__setattr__", "self, name, value"),
    Target(f"{MODULE}:ConfigModule.__delattr__", "self, name"),
    Target(f"{MODULE}:_UNSET_SENTINEL"),
    Target(f"{MODULE}:ConfigModule.get_hash", "self"),
    Target(f"{MODULE}:ConfigModule._get_dict", "self, ignored_keys, ignored_prefixes, skip_default.*"),
    Target(f"{MODULE}:install_config_module", "module"),
    Target(f"{MODULE}:_ConfigEntry.env_value_default"),
    Target(f"{MODULE}:ContextVar"),
    Target(f"{MODULE}:_ImplicationConfigModule.__setattr__", "self, name, value", since="2.15"),
    Target(f"{MODULE}:_ImplicationConfigPatch.__exit__", "self, .*", since="2.15"),
    Target(f"{MODULE}:ConfigModule._resolve_patch_changes", "self, changes", since="2.15"),
    Target(f"{MODULE}:ConfigModule._restore_user_overrides", "self, saved", since="2.16"),
]
