"""What a report says about its process: which one it is, and what was on and watched there."""

from __future__ import annotations

import os
import sys
from typing import Any

from torchfix_fx import environment, hook, settings
from torchfix_fx.editing.declaration import Matters

RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
ENGINE, DISTRIBUTED = "torchfix_fx.engine.lifecycle", "torch.distributed.distributed_c10d"
_rank_in_group: int | None = None  # It is kept after the group has been destroyed.


def rank() -> int | None:
    global _rank_in_group
    # torch's functions for this are often mocked, and a test may count their calls.
    group: Any = getattr(getattr(sys.modules.get(DISTRIBUTED), "_world", None), "_default_pg", None)
    if type(group).__module__.startswith("torch."):
        _rank_in_group = group.rank()
    if _rank_in_group is not None:
        return _rank_in_group
    given = (os.environ.get(variable, "") for variable in RANK_VARIABLES)
    return next((int(text) for text in given if text.isdecimal()), None)


def label(pid: int, rank: int | None) -> str:
    return f"process {pid}" + ("" if rank is None else f", rank {rank}")


def coverage() -> dict[str, Any]:
    if not hook.is_imported(ENGINE):  # It comes with torch.
        is_off = environment.switched_off() or settings.has("TORCHFIX_FX_ONLY", "none")
        return {"fixes_on": not is_off, "watchers": [], "patches_off": []}
    engine = sys.modules[ENGINE]
    patches, states, applied = engine.patches.copy(), engine.states.copy(), list(engine.applied)
    watchers = [name for name in patches if patches[name].subject == "watchers"]
    fixes = [
        name
        for name in patches
        if name not in watchers and patches[name].matters is not Matters.ONLY_TO_OTHERS
    ]
    off = [
        name for name in states if states[name].name in (engine.DISABLED, engine.STOOD_DOWN, engine.REVERTED)
    ]
    return {
        "fixes_on": any(name in applied for name in fixes),
        "watchers": [name for name in watchers if name in applied],
        "patches_off": [name for name in (*fixes, *watchers) if name in off and not patches[name].opt_in],
    }
