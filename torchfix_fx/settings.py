"""Reads the TORCHFIX_FX_* environment variables, as people type them."""

from collections.abc import Collection, Mapping

from torchfix_fx.environment import items_of
from torchfix_fx.log import warn_once

_NO = ("0", "false", "f", "no", "n", "off", "none")
ignored: dict[str, list[str]] = {}  # What made no sense in each variable, when it was last read.


def means_no(item: str) -> bool:
    return item.lower() in _NO


def normalise(name: str) -> str:
    return "-".join(name.lower().replace("_", " ").replace("-", " ").split())


def patch_names(variable: str, meanings: Mapping[str, Collection[str]]) -> set[str]:
    """The patches that a comma list names. `meanings` gives the patches that each valid name stands for."""
    spellings = {_letters(name): patches for name, patches in meanings.items()}
    typed = [item for item in items_of(variable) if not means_no(item)]
    unknown = ignored[variable] = [item for item in typed if _letters(item) not in spellings]
    if unknown:
        warn_once(f"ignoring {', '.join(unknown)} in {variable}. Valid names: {', '.join(meanings)}.")
    return {patch for item in typed for patch in spellings.get(_letters(item), ())}


def has(variable: str, word: str) -> bool:
    return word in map(_letters, items_of(variable))


def _letters(name: str) -> str:
    return normalise(name).replace("-", "")


def guarded_getters() -> list[str]:
    """The `module:function` entries of TORCHFIX_FX_GUARD."""
    getters, malformed = [], []
    for item in items_of("TORCHFIX_FX_GUARD"):
        halves = [half.strip() for half in item.split(":")]
        if len(halves) == 2 and all(part.isidentifier() for half in halves for part in half.split(".")):
            getters.append(":".join(halves))
        else:
            malformed.append(item)
    ignored["TORCHFIX_FX_GUARD"] = malformed
    if malformed:
        warn_once(
            f"ignoring {', '.join(malformed)} in TORCHFIX_FX_GUARD. "
            "Valid entries are module:function and module:Class.method, separated by commas."
        )
    return list(dict.fromkeys(getters))
