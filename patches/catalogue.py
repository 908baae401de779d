"""Every patch, in the order of applying. Where two surround one function, the earlier is the outer.

A patch's code is in SUBJECT/NAME.py. It is loaded only if the patch is wanted, once `loads_after` is imported.
"""

from typing import Any

from torchfix_fx.editing.declaration import Patch, Range

DYNAMO, AOT, EXPORT = "torch._dynamo", "torch._functorch.aot_autograd", "torch.export._trace"
SERDE = "torch._export.serde.serialize"
# What patches commonly need.
UNSEEN = "unseen-by-dynamo"
OWN_BACKWARD = "autograd-thread"  # For per-thread state that a backward pass has to see.
COMPANY = "second-thread"  # For staying dormant while one thread works alone.
ORIGINALS = "dynamo-sees-originals"  # For stand-ins.


def _patch(name: str, subject: str, loads_after: str, *requires: str, later: str = "", **rest: Any) -> Patch:
    """A patch whose changes compiled code could reach, as nearly all are. It needs UNSEEN."""
    completed_by = (UNSEEN, later) if later else (UNSEEN,)
    return Patch(name, subject, loads_after, requires=requires, completed_by=completed_by, **rest)


# fmt: off
PATCHES = [
    # The name, the subject, the module that it is loaded after, and the patches that it requires.
    Patch("import-order", "process", "torch"),
    Patch("unseen-by-dynamo", "dynamo", DYNAMO),
    _patch("second-thread", "dynamo", DYNAMO),
    _patch("dynamo-sees-originals", "dynamo", DYNAMO),
    _patch("autograd-thread", "autograd", "torch"),
    _patch("fx-tracing-flag", "fx", "torch", OWN_BACKWARD, until="2.14"),
    _patch("fx-hooks", "fx", "torch", OWN_BACKWARD, later=ORIGINALS),
    _patch("fx-constant-names", "fx", "torch"),
    _patch("graph-code", "fx", "torch"),
    _patch("graph-unpickling", "fx", "torch"),
    _patch("make-fx-state", "fx", "torch", OWN_BACKWARD),
    _patch("node-metadata", "fx", "torch", OWN_BACKWARD),
    _patch("dispatch-state", "fx", "torch", OWN_BACKWARD),
    _patch("dispatch-cache", "fx", "torch"),
    _patch("operator-lookup", "fx", DYNAMO),
    _patch("graph-module-state", "fx", DYNAMO, OWN_BACKWARD),
    _patch("config-patch", "config", "torch", OWN_BACKWARD, later="config-in-pools", until="2.12"),
    _patch("config-in-pools", "config", "torch._inductor.async_compile", "config-patch", until="2.12"),
    _patch("config-from-main", "config", "torch", since="2.12"),
    # On 2.13 the shared is_compiling() is what hides a compile's FX flag from other threads.
    _patch("compiling-flags", "dynamo", DYNAMO, "fx-tracing-flag", OWN_BACKWARD, until="2.16"),
    _patch("call-flags", "dynamo", DYNAMO, OWN_BACKWARD, since="2.9"),
    _patch("skip-rules", "dynamo", DYNAMO, since="2.11"),
    _patch("compile-metrics", "dynamo", DYNAMO, since="2.6", until="2.11"),
    Patch("seed-watch", "dynamo", "torch"),
    _patch("unseeded-streams", "dynamo", DYNAMO, "seed-watch"),
    _patch("random-streams", "dynamo", DYNAMO, "unseeded-streams", opt_in=True),
    _patch("fullgraph-count", "dynamo", DYNAMO, COMPANY, since="2.11", until="2.15"),
    _patch("compile-once", "dynamo", DYNAMO, COMPANY),
    _patch("safe-reset", "dynamo", DYNAMO, COMPANY, "compile-once", since="2.7", until="2.16",
           fault=Range("2.5", "2.16")),
    _patch("reset-backends", "dynamo", DYNAMO, COMPANY),
    _patch("global-settings", "dynamo", DYNAMO, COMPANY),
    Patch("inductor-first-use", "dynamo", "torch._inductor.pattern_matcher"),
    _patch("inductor-lowering", "dynamo", "torch._inductor.graph"),
    _patch("aot-switches", "autograd", AOT, ORIGINALS, COMPANY),
    _patch("external-objects", "autograd", AOT, since="2.10"),
    _patch("backward-once", "autograd", AOT, OWN_BACKWARD, COMPANY),
    _patch("export-state", "export", EXPORT, OWN_BACKWARD),
    _patch("buffer-hooks", "export", EXPORT),
    _patch("export-builtins", "export", "torch._export.non_strict_utils", ORIGINALS, since="2.8"),
    _patch("export-load", "export", SERDE),
    _patch("export-save", "export", SERDE),
    _patch("export-compile-lock", "export", DYNAMO, since="2.9"),
    _patch("export-own-code", "export", DYNAMO, COMPANY, "compile-once", until="2.10"),
    _patch("export-keeps-caches", "export", "torch._dynamo.functional_export", COMPANY, "compile-once", since="2.10"),
    _patch("operator-kernels", "export", AOT, OWN_BACKWARD),
    _patch("torchscript-turns", "export", "torch"),
    _patch("onnx-torchscript", "export", "torch.onnx", "torchscript-turns"),
    _patch("onnx-flag", "export", "torch.onnx._internal.exporter._flags", since="2.8"),
    _patch("onnx-translation", "export", "torch.onnx._internal.exporter._core"),
    Patch("fork-child", "process", DYNAMO),
    _patch("switch-interval", "process", DYNAMO, COMPANY),
    _patch("source-parsing", "process", "torch"),
    _patch("frame-evaluator", "process", DYNAMO),
    _patch("fake-device-guard", "cuda", "torch", since="2.10", until="2.12"),
    # These two have been run on a GPU with torch 2.11 only.
    _patch("cuda-captures", "cuda", "torch", since="2.11", until="2.12", fault=Range("2.5", None)),
    _patch("cuda-graphs", "cuda", "torch._inductor.cudagraph_trees", "cuda-captures", OWN_BACKWARD, COMPANY,
           since="2.11", until="2.12", fault=Range("2.5", None)),
    Patch("triton-autotune", "libraries", "triton.runtime.autotuner"),
    _patch("transformers-flex-cache", "libraries", "transformers.integrations.flex_attention"),
    _patch("transformers-loading", "libraries", "transformers.modeling_utils", later=ORIGINALS),
    _patch("diffusers-loading", "libraries", "diffusers.models.modeling_utils", later=ORIGINALS),
    _patch("accelerate-loading", "libraries", "accelerate.big_modeling", later=ORIGINALS),
    _patch("peft-loading", "libraries", "peft.utils.integrations", later=ORIGINALS),
]
# fmt: on

# What TORCHFIX_FX_ONLY=core stands for, with all that these need.
CORE = ("fx-tracing-flag", "fx-hooks", "transformers-flex-cache")


def guard_for(getter: str) -> Patch:
    """The patch for one `module:function` entry of TORCHFIX_FX_GUARD."""
    return _patch(f"guard:{getter}", "libraries", getter.partition(":")[0])
