"""Lets a setting assigned on the main thread reach every thread that has not made its own.

Symptom: recompile_limit = 64 at start-up has no effect on worker threads, whose ninth shape runs eagerly.
Cause: from torch 2.12 an assignment is stored in a ContextVar.
Upstream: https://github.com/pytorch/pytorch/issues/186537
Remove: when torch shares plain assignments again.

The value is stored as the setting's environment default: torch reads that next, so reads cost no more.
"""

import sys
from contextvars import ContextVar
from copy import deepcopy
from types import ModuleType
from typing import Any

from torchfix_fx import threads
from torchfix_fx.config_writes import ENTER, EXIT, INTERNAL, kind_of_write
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

MODULE = "torch.utils._config_module"
# The settings that this thread's open blocks have changed, with its own value of each before.
_blocks: ContextVar[tuple[tuple[Any, Any], ...]] = ContextVar("blocks", default=())


class _Shared:
    def __init__(self, edits: Edits) -> None:
        self.edits, self.unset = edits, sys.modules[MODULE]._UNSET_SENTINEL
        self.changed: set[int] = set()
        self.version = 0

    def publish(self, entry: Any, value: Any) -> None:
        if id(entry) not in self.changed:
            self.changed.add(id(entry))
            self.edits.on_undo(setattr, entry, "env_value_default", entry.env_value_default)
        entry.env_value_default = value
        self.version += 1

    def adopt(self, config: Any) -> None:
        """Share what was assigned before activation, and the containers that people change in place."""
        for entry in config._config.values():
            if (own := entry.user_override.get()) is not self.unset and threads.on_main_thread():
                self.publish(entry, own)
            elif type(entry.default) in (list, set, dict) and entry.env_value_default is self.unset:
                container = deepcopy(entry.default)
                if container == entry.default:  # Otherwise torch would take it for a changed setting.
                    self.publish(entry, container)


def apply(edits: Edits) -> None:
    module, shared = sys.modules[MODULE], _Shared(edits)
    stock_set, stock_install = module.ConfigModule.__setattr__, module.install_config_module

    @edits.replace(module.ConfigModule, "__setattr__")
    def set_option(config: Any, name: str, value: Any) -> None:
        entry = config._config.get(name)
        if entry is None or entry.alias is not None:
            return stock_set(config, name, value)
        kind, blocks, before = kind_of_write(sys._getframe(1)), _blocks.get(), entry.user_override.get()
        inherited = entry.default if entry.env_value_default is shared.unset else entry.env_value_default
        stock_set(config, name, value)
        places = [place for place, block in enumerate(blocks) if block[0] is entry]
        if kind == ENTER:
            _blocks.set((*blocks, (entry, before)))
        elif places:
            if kind == EXIT:
                # torch restores the value that it saw, which would shut out the main thread's next one.
                _blocks.set(blocks[: places[-1]] + blocks[places[-1] + 1 :])
                entry.user_override.set(blocks[places[-1]][1])
        elif kind == INTERNAL and before is shared.unset and value is inherited:
            entry.user_override.set(before)
        elif kind == INTERNAL and (value is shared.unset or threads.is_compiling_here()):
            pass  # Dynamo is acting out a block in the code that it traces.
        elif threads.on_main_thread():
            shared.publish(entry, value)

    @edits.replace(module, "install_config_module")
    def install_config_module(config: ModuleType) -> None:
        stock_install(config)
        shared.adopt(config)

    for config in list(sys.modules.values()):
        if issubclass(type(config), module.ConfigModule):
            shared.adopt(config)
    for reader in ("_get_dict", "get_hash"):
        _refresh_before(edits, module.ConfigModule, reader, shared)


def _refresh_before(edits: Edits, config_class: Any, reader: str, shared: _Shared) -> None:
    """Cache keys come from per-thread caches, which only a thread's own writes mark as stale."""
    stock_read = getattr(config_class, reader)
    seen: ContextVar[dict[str, int]] = ContextVar("seen")

    @edits.replace(config_class, reader)
    def read(config: Any, *args: Any, **kwargs: Any) -> Any:
        versions = seen.get({})
        if "_hash_dirty_var" not in vars(config):
            config._is_dirty = True  # torch 2.12 has one cached hash for all threads.
        elif versions.get(config.__name__) != shared.version:
            seen.set({**versions, config.__name__: shared.version})
            config._hash_dirty_var.set(True)
            config._get_dict_dirty_keys_var.set(None)
        return stock_read(config, *args, **kwargs)


PATCH = Patch(
    "config-from-main",
    [
        Target(f"{MODULE}:ConfigModule.__setattr__", "self, name, value"),
        Target(f"{MODULE}:ConfigModule.get_hash", "self"),
        Target(f"{MODULE}:ConfigModule._get_dict", "self, ignored_keys, ignored_prefixes, skip_default.*"),
        Target(f"{MODULE}:install_config_module", "module"),
        Target(f"{MODULE}:_ConfigEntry.env_value_default"),
        Target(f"{MODULE}:ContextVar"),
    ],
    apply,
    since="2.12",
)
