"""Makes torch's own reads and writes of a setting go to the calling thread's top layer, if it has one."""

import sys
from collections import UserDict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from torchfix_fx.editing import Edits
from torchfix_fx.editing.edits import CLASS_CHANGED, SET
from torchfix_fx.native import mutex
from torchfix_fx.patches.config.layers import Setting, top, value_of

MODULE = "torch.utils._config_module"
_DELETED = object()


def _write(setting: Setting, value: object, write_shared: Callable[[object], None]) -> None:
    layer = top(setting)
    if layer is not None:
        layer.values[setting] = value
    # A worker's own assignment still reaches the others, unless the main thread has made one.
    if layer is None or not (layer.is_block or setting.assigned_on_main):
        write_shared(value)


def _layered_entry_class(plain: type) -> type:
    """For the entry of one setting, from torch 2.6. The shared value stays where it was."""

    def read(entry: Any) -> object:
        return value_of(entry.setting, vars(entry)["user_override"])

    def write(entry: Any, value: object) -> None:
        _write(entry.setting, value, partial(vars(entry).__setitem__, "user_override"))

    return type(plain.__name__, (plain,), {"user_override": property(read, write)})


class _LayeredDict(UserDict[str, Any]):
    """The settings of a module in torch 2.5, where they are a plain dict."""

    def __init__(self, shared: dict[str, Any]) -> None:
        self.data = shared
        self.settings: dict[str, Setting] = {}

    def __getitem__(self, name: str) -> Any:
        value = self.data.get(name, _DELETED)
        value = value_of(self.settings[name], value) if name in self.settings else value
        if value is _DELETED:
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        _write(self.settings.get(name) or Setting(), value, partial(self.data.__setitem__, name))

    def __delitem__(self, name: str) -> None:
        _write(self.settings.get(name) or Setting(), _DELETED, lambda _: self.data.__delitem__(name))

    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        return deepcopy(dict(self), memo)


class Storage:
    """Gives a setting layers when it is first needed. The others stay as they are."""

    def __init__(self, edits: Edits) -> None:
        self.edits, self.active = edits, True
        self.settings: dict[tuple[str, str], Setting] = {}
        plain = getattr(sys.modules[MODULE], "_ConfigEntry", None)
        self.unset = getattr(sys.modules[MODULE], "_UNSET_SENTINEL", None)
        self.entry_class = plain and _layered_entry_class(plain)
        edits.note("", SET, partial(setattr, self, "active", False))

    def target_of(self, config: Any, name: str) -> tuple[Any, str]:
        """The setting that an alias stands for, or else this one."""
        entry = config._config.get(name)
        is_alias = self.entry_class and getattr(entry, "alias", None) is not None
        return self.target_of(*config._get_alias_module_and_name(entry)) if is_alias else (config, name)

    def holds(self, config: Any, name: str) -> bool:
        """Whether this is a setting, perhaps a deleted one. An alias isn't: its write comes back with its target."""
        names = config._config if self.entry_class else config._allowed_keys
        return name in names and self.target_of(config, name) == (config, name)

    def setting(self, config: Any, name: str) -> Setting:
        key = (config.__name__, name)
        if key not in self.settings:
            with mutex:
                if key not in self.settings:
                    self.settings[key] = self._add_layers(config, name)
        return self.settings[key]

    def mark_as_set(self, config: Any, name: str) -> None:
        """torch ends a block by assigning the old value, which also brings a deleted setting back."""
        config._is_dirty = True  # Its cached hash is stale.
        if self.entry_class:
            entry = config._config[name]
            entry.hide = False
            if entry.user_override is self.unset:
                with mutex:  # Or this could undo another thread's assignment.
                    entry.user_override = getattr(config, name)

    def _add_layers(self, config: Any, name: str) -> Setting:
        setting = Setting()
        if self.entry_class:
            entry = config._config[name]
            undo = partial(setattr, entry, "__class__", type(entry))
            self.edits.note(f"{config.__name__}:{name}", CLASS_CHANGED, undo)
            vars(entry).update(setting=setting, user_override=entry.user_override)
            entry.__class__ = self.entry_class
            return setting
        if type(config._config) is dict:
            self.edits.note(
                f"{config.__name__}:_config", SET, partial(vars(config).update, _config=config._config)
            )
            vars(config)["_config"] = _LayeredDict(config._config)
        config._config.settings[name] = setting
        return setting
