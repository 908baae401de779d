"""Everything that can be found, most important first, with what to do about it."""

from typing import NamedTuple


class Kind(NamedTuple):
    group: str
    advice: str
    possible: bool = False  # torch doesn't record enough to be sure.


ERROR, REMAINS, FALLBACK, WAIT, PREVENTED, WORK = "error", "race", "fallback", "wait", "prevented", "work"
SERIOUS = (ERROR, REMAINS, FALLBACK)
_NOTHING = "Nothing: keep the package on."
_SHARED_MODELS = "Set TORCHFIX_FX_ENABLE=shared-models"

KINDS = {
    "fx-error": Kind(
        ERROR, "Run with the patches on, or don't trace while other threads call compiled code."
    ),
    "wait-gave-up": Kind(
        ERROR, "See whether that thread waits for this one. The race is then as on stock torch."
    ),
    "patch-failed": Kind(ERROR, "Report it. The calls that met the fault ran as on stock torch."),
    "crossed-traces": Kind(REMAINS, "Run with the patches on, or trace on one thread."),
    "called-during-export": Kind(REMAINS, "Export a copy.deepcopy of the model."),
    "shared-functional-call": Kind(REMAINS, "Give each thread a copy.deepcopy of the module."),
    "shared-adapters": Kind(REMAINS, f"{_SHARED_MODELS}, or put one lock around the model's calls."),
    "adapter-switched": Kind(
        REMAINS, "Pass adapter_names= with TORCHFIX_FX_ENABLE=shared-models, or lock the switch and the call."
    ),
    "shared-tokenizer": Kind(REMAINS, f"{_SHARED_MODELS}, or give each thread a copy.deepcopy of it."),
    "shared-pipeline": Kind(REMAINS, f"{_SHARED_MODELS}, or put one lock around the pipeline's calls."),
    "default-dtype": Kind(
        REMAINS, "Load in the default dtype and convert afterwards, or name the dtype in served code."
    ),
    "attention-backends": Kind(REMAINS, "Choose the backends once, before threads start."),
    "forward-mode": Kind(REMAINS, "Put one lock around forward-mode derivatives."),
    "shared-autocast-object": Kind(REMAINS, "Make a new torch.autocast(...) for each `with` block."),
    "sparse-checks-off": Kind(REMAINS, "Pass check_invariants= to the constructor, in place of a block."),
    "draws-replayed": Kind(
        REMAINS, "Use torchfix_fx.random_stream(), or TORCHFIX_FX_ENABLE=thread-streams.", True
    ),
    "seed-set": Kind(
        REMAINS, "Use torchfix_fx.random_stream(seed), or TORCHFIX_FX_ENABLE=thread-streams.", True
    ),
    "recompile-limit": Kind(
        FALLBACK, "Raise recompile_limit on the main thread, or compile with dynamic=True."
    ),
    "wait": Kind(
        WAIT, "If it is for a compile, warm up each shape first. docs/limits.md lists the other waits."
    ),
    "compiled-inline": Kind(
        WAIT, "Warm it up before you serve it, or see docs/background.md for that reason."
    ),
    "compile-discarded": Kind(PREVENTED, "If it keeps happening, leave the model alone while it compiles."),
    "fx-tracing-flag": Kind(PREVENTED, _NOTHING),
    "compiling-flags": Kind(PREVENTED, _NOTHING),
    "fx-hooks": Kind(PREVENTED, _NOTHING),
    "compile-once": Kind(PREVENTED, _NOTHING),
    "compile": Kind(WORK, "If it recompiles, pad the inputs or compile with dynamic=True."),
    "pending-compile": Kind(WORK, "Nothing: its calls run eagerly meanwhile."),
    "backward-compile": Kind(WORK, "Warm up the backward pass too."),
    "export": Kind(WORK, "Export a copy of any model that other threads use."),
    "trace": Kind(WORK, "Nothing."),
}
