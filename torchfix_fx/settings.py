"""Reads the TORCHFIX_FX_* environment variables, as people type them."""

import os
from collections.abc import Collection

from torchfix_fx.log import warn_once

_NO = ("0", "false", "no", "off")


def normalise(name: str) -> str:
    return "-".join(name.lower().replace("_", " ").replace("-", " ").split())


def patch_names(variable: str, valid: Collection[str]) -> set[str]:
    """The patches that a comma list names."""
    spellings = {normalise(name).replace("-", ""): name for name in valid}
    typed = {item: normalise(item).replace("-", "") for item in _items(variable) if item.lower() not in _NO}
    unknown = [item for item, key in typed.items() if key not in spellings]
    if unknown:
        warn_once(f"ignoring {', '.join(unknown)} in {variable}. Valid patch names: {', '.join(valid)}.")
    return {spellings[key] for key in typed.values() if key in spellings}


def guarded_getters() -> list[str]:
    """The `module:function` entries of TORCHFIX_FX_GUARD."""
    getters, malformed = [], []
    for item in _items("TORCHFIX_FX_GUARD"):
        halves = [half.strip() for half in item.split(":")]
        if len(halves) == 2 and all(part.isidentifier() for half in halves for part in half.split(".")):
            getters.append(":".join(halves))
        else:
            malformed.append(item)
    if malformed:
        warn_once(
            f"ignoring {', '.join(malformed)} in TORCHFIX_FX_GUARD. "
            "Valid entries are module:function and module:Class.method, separated by commas."
        )
    return list(dict.fromkeys(getters))


def _items(variable: str) -> list[str]:
    return [item.strip() for item in os.environ.get(variable, "").split(",") if item.strip()]
