"""Lets a setting assigned on the main thread reach every thread that has not assigned it itself.

Symptom: recompile_limit = 64 at start-up has no effect on worker threads, whose ninth shape runs eagerly.
Cause: from torch 2.12 an assignment is stored in a ContextVar.
Upstream: https://github.com/pytorch/pytorch/issues/186537
Remove: when torch shares plain assignments again.

The main thread's value is stored where torch keeps a default that comes from an environment variable. torch already
looks there when a thread has no value of its own, so reading a setting costs no more than before.

What config.patch sets is not passed on; temporary_settings.py keeps such temporary assignments apart. A program's own
assignment is always passed on, even if the program later assigns the old value back.
"""

import sys
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Hook, Target, faults
from torchfix_fx.editing.edits import SET
from torchfix_fx.isolation import threads
from torchfix_fx.patches.config import temporary_settings
from torchfix_fx.patches.config.temporary_settings import UNSET, Temporary, is_temporary, opened_by

MODULE = "torch.utils._config_module"
EFFECTS = [
    "Stores the main thread's value of a setting as its default. All threads share a default list, set or dict."
]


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


def _after_assigning(self: Any, name: str) -> AroundHook:
    entry = self._config.get(name)
    if (
        entry is not None and entry.alias is None
    ):  # Assigning an alias assigns its target, which comes here too.
        before = entry.user_override.get()
        yield
        temporary_settings.after_write(entry, before)


def _follow_patch_class(kind: Any) -> None:
    """config.patch defines a class for each block."""
    if kind.__module__ != MODULE:
        return
    stock_enter, stock_exit = kind.__enter__, kind.__exit__
    config = _config_that_warns_in(stock_enter)

    def begin(self: Any) -> None:
        # torch warns once, at the line that entered the block. Left to `stock_enter`, that would be a line of ours.
        for name in self.changes if config else ():
            entry = config._config.get(name)
            if entry is None or entry.hide:
                break
            config._warn_if_deprecated(name, entry)
        with Hook(_begin_patch, "config-from-main").run([self]):
            stock_enter(self)

    def end(self: object, *error: object) -> None:
        with Hook(_end_patch, "config-from-main").run([self]):
            stock_exit(self, *error)

    kind.__enter__, kind.__exit__ = begin, end


def _config_that_warns_in(enter: Any) -> Any:
    """From torch 2.16, a block's `__enter__` itself warns of deprecated settings. Before that, this gives None."""
    code = enter.__code__
    if "_warn_if_deprecated" in code.co_names:
        return enter.__closure__[code.co_freevars.index("config")].cell_contents
    return None


def _begin_patch(self: object) -> AroundHook:
    block = Temporary(self)
    try:
        yield
    except BaseException:
        block.end()
        raise
    block.takes_writes = False  # In its body, assignments to other settings are plain.


def _end_patch(self: object) -> AroundHook:
    if block := opened_by(self):
        try:
            block.takes_writes = True
            yield
        finally:
            block.end(has_restored=True)


def apply(edits: Edits) -> None:
    module, shared = sys.modules[MODULE], _Shared(edits)
    edits.register(temporary_settings.publishers, shared.publish)
    edits.surround(module.ConfigModule.__setattr__)(_after_assigning)
    follow = edits.with_fallback(_follow_patch_class, faults.nothing)
    edits.set(module.ContextDecorator, "__init_subclass__", classmethod(follow))
    if hasattr(module, "_ImplicationConfigModule"):
        _follow_implying_modules(edits, module)
    if hasattr(module.ConfigModule, "_restore_user_overrides"):
        _follow_restores(edits, module, shared)

    @edits.surround(module.ConfigModule.__delattr__)
    def withdraw(self: Any, name: str) -> AroundHook:
        yield
        entry = self._config[name]
        if threads.on_main_thread() and not is_temporary(entry):
            shared.withdraw(entry)

    @edits.surround(module.install_config_module)
    def adopt(module: Any) -> AroundHook:
        yield
        shared.adopt(module)

    for config in list(sys.modules.values()):
        if issubclass(type(config), module.ConfigModule):
            shared.adopt(config)
    for reader in ("_get_dict", "get_hash"):
        _refresh_before(edits, module.ConfigModule, reader, shared)


def _follow_implying_modules(edits: Edits, module: Any) -> None:
    """From torch 2.15, a module in which one setting implies others, such as Inductor's, stores values its own way."""

    @edits.surround(module._ImplicationConfigModule.__setattr__)
    def after_assigning_a_source(self: Any, name: str) -> AroundHook:
        if name in self._implication_sources:
            yield from _after_assigning(self, name)

    @edits.surround(module._ImplicationConfigPatch.__enter__)
    def begin_patch(self: Any) -> AroundHook:
        yield
        block, (targets, modules) = Temporary(self), self.config._resolve_patch_changes(self.changes)
        block.takes_writes = False
        for entry in [owner._config[name] for owner, name, _ in targets if owner in modules]:
            block.take(entry, entry.user_override.get())

    edits.surround(module._ImplicationConfigPatch.__exit__)(_end_patch)


def _follow_restores(edits: Edits, module: Any, shared: _Shared) -> None:
    @edits.surround(module.ConfigModule._restore_user_overrides)
    def take_back(self: Any, saved: dict[str, object]) -> AroundHook:
        for name, value in saved.items() if threads.on_main_thread() else ():
            entry = self._config[name]
            if entry.user_override.get() is entry.env_value_default is not UNSET:  # It was published.
                shared.withdraw(entry)
                if value is not UNSET and not is_temporary(entry):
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
    Target(f"{MODULE}:ConfigModule.__getattr__", "self, name"),
    Target(f"{MODULE}:ConfigModule.patch"),
    Target(f"{MODULE}:_UNSET_SENTINEL"),
    Target(f"{MODULE}:ContextDecorator"),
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
