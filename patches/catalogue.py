"""Every patch, in the order of applying. Where two surround one function, the earlier is the outer.

A patch's code is in SUBJECT/NAME.py, or is a row of a `table`. It is loaded only if the patch is wanted, once the
module `after` has been imported. editing/declaration.py explains the other fields.
"""

import sys

from torchfix_fx.editing.declaration import Matters, Patch, Range
from torchfix_fx.isolation import gil

DYNAMO, AOT, EXPORT = "torch._dynamo", "torch._functorch.aot_autograd", "torch.export._trace"
SERDE, GLOBALS = "torch._export.serde.serialize", "thread_globals"
LAZY_IMPORTS = "libraries.lazy_imports"
# What patches commonly need.
OWN_BACKWARD = "autograd-thread"  # For per-thread state that a backward pass has to see.
SECOND_THREAD = "second-thread"  # For staying dormant while one thread works alone.
HELPERS = "helpers"  # For a block, or the hold of a lock, that has to reach the threads it starts.
UNSEEN = ("unseen-by-dynamo",)  # For any change that compiled code could reach.
DISPATCHERS = (*UNSEEN, "dynamo-sees-originals")  # For overriding functions.
# A compile in the background overlaps whatever the program does.
BESIDE_A_COMPILE = (
    "fx-tracing-flag", "fx-hooks", "fx-constant-names", "graph-code", "make-fx-state", "node-metadata",
    "dispatch-state", "dispatch-cache", "operator-lookup", "graph-module-state", "config-patch", "config-from-main",
    "compiling-flags", "call-flags", "skip-rules", "compile-metrics", "export-compile-lock", "fullgraph-count",
    "compile-once", "safe-reset", "global-settings", "inductor-lowering", "aot-switches", "external-objects",
    "operator-kernels", "import-order", "fork-child", "switch-interval", "source-parsing", "frame-evaluator",
    "fake-device-guard", "unseeded-streams", "own-streams", "python-rewinds", "dict-snapshots", "changed-containers",
    "dying-entries", "imports-in-compiles", "late-pools", "late-imports",
)  # fmt: skip
SUPPORT, WITH_THREADS = Matters.ONLY_TO_OTHERS, Matters.WITH_THREADS

# fmt: off
PATCHES = [
    Patch("import-order", "process", after="torch"),
    Patch("late-imports", "process", after="torch", requires=["import-order"], matters=WITH_THREADS),
    Patch("unseen-by-dynamo", "dynamo", after=DYNAMO, matters=SUPPORT),
    Patch("helpers", "threads", after="torch", completed_by=[*UNSEEN, "helpers-in-thread-pool"], matters=SUPPORT),
    Patch("helpers-in-thread-pool", "threads", after="multiprocessing.pool", requires=[HELPERS], matters=SUPPORT),
    Patch("mock-patch", "threads", after="unittest.mock", matters=WITH_THREADS),
    Patch("second-thread", "dynamo", after=DYNAMO, completed_by=UNSEEN, matters=SUPPORT),
    Patch("dynamo-sees-originals", "dynamo", after=DYNAMO, completed_by=UNSEEN, matters=SUPPORT),
    Patch("python-rewinds", "dynamo", after=DYNAMO, completed_by=UNSEEN, matters=SUPPORT),
    Patch("checked-compiles", "dynamo", after=DYNAMO, since="2.7", opt_in=True, completed_by=UNSEEN, matters=SUPPORT),
    # It comes early so that its hooks run before any other waits for a lock.
    Patch("background-worker", "background", after=DYNAMO, since="2.7", opt_in=True,
          requires=[SECOND_THREAD, "checked-compiles"], matters=WITH_THREADS,
          completed_by=[*BESIDE_A_COMPILE, "background-backward", "background-flex"]),
    Patch("background-backward", "background", after=AOT, since="2.7", opt_in=True,
          requires=["background-worker"], matters=SUPPORT),
    Patch("background-flex", "background", after="torch.nn.attention.flex_attention", since="2.7", opt_in=True,
          requires=["background-worker"], matters=SUPPORT),
    Patch("background-compile", "background", after=DYNAMO, since="2.7", opt_in=True, requires=["background-worker"]),
    Patch("steady-compiles", "dynamo", after=DYNAMO, since="2.7", opt_in=True, requires=["checked-compiles"],
          completed_by=["fullgraph-count"], matters=WITH_THREADS),
    Patch("autograd-thread", "autograd", after="torch", completed_by=UNSEEN),
    Patch("fx-tracing-flag", "fx", after="torch", until="2.14", table=GLOBALS,
          requires=[OWN_BACKWARD], completed_by=UNSEEN),
    Patch("fx-hooks", "fx", after="torch", requires=[OWN_BACKWARD, HELPERS], completed_by=DISPATCHERS),
    Patch("fx-constant-names", "fx", after="torch", completed_by=UNSEEN),
    Patch("graph-code", "fx", after="torch", completed_by=UNSEEN),
    Patch("graph-unpickling", "fx", after="torch", completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("make-fx-state", "fx", after="torch", table=GLOBALS, requires=[OWN_BACKWARD], completed_by=UNSEEN),
    Patch("node-metadata", "fx", after="torch", requires=[OWN_BACKWARD, HELPERS], completed_by=UNSEEN,
          matters=WITH_THREADS),
    Patch("dispatch-state", "fx", after="torch", requires=[OWN_BACKWARD], completed_by=UNSEEN),
    Patch("dispatch-cache", "fx", after="torch", completed_by=UNSEEN),
    Patch("operator-lookup", "fx", after=DYNAMO, completed_by=UNSEEN),
    Patch("graph-module-state", "fx", after=DYNAMO, table=GLOBALS, requires=[OWN_BACKWARD], completed_by=UNSEEN),
    Patch("config-patch", "config", after="torch", until="2.12",
          requires=[OWN_BACKWARD, HELPERS], completed_by=[*UNSEEN, "config-in-pools"], matters=WITH_THREADS),
    Patch("config-in-pools", "config", after="torch._inductor.async_compile", until="2.12",
          requires=["config-patch"], completed_by=UNSEEN, matters=SUPPORT),
    Patch("config-from-main", "config", after="torch", since="2.12",
          completed_by=[*UNSEEN, "config-in-dynamo", "config-in-export"], matters=WITH_THREADS),
    Patch("config-in-dynamo", "config", after=DYNAMO, since="2.12", table="config.temporary_settings",
          requires=["config-from-main"], matters=SUPPORT),
    Patch("config-in-export", "config", after=EXPORT, since="2.12", table="config.temporary_settings",
          requires=["config-from-main"], matters=SUPPORT),
    # On 2.13 the shared is_compiling() is what hides a compile's FX flag from other threads.
    Patch("compiling-flags", "dynamo", after=DYNAMO, until="2.16", table=GLOBALS,
          requires=["fx-tracing-flag", OWN_BACKWARD], completed_by=UNSEEN),
    Patch("call-flags", "dynamo", after=DYNAMO, since="2.9", requires=[OWN_BACKWARD, HELPERS], completed_by=UNSEEN),
    # It comes after call-flags, so that it works inside that one's blocks.
    Patch("shared-decorators", "dynamo", after=DYNAMO, since="2.9", requires=["call-flags"], completed_by=UNSEEN,
          matters=WITH_THREADS),
    Patch("skip-rules", "dynamo", after=DYNAMO, since="2.11", table=GLOBALS, completed_by=UNSEEN),
    Patch("compile-metrics", "dynamo", after=DYNAMO, since="2.6", until="2.11", table=GLOBALS, completed_by=UNSEEN),
    Patch("export-compile-lock", "export", after=DYNAMO, since="2.9", requires=[HELPERS], completed_by=UNSEEN),
    Patch("seed-watch", "dynamo", after="torch", completed_by=UNSEEN, matters=SUPPORT),
    Patch("unseeded-streams", "dynamo", after=DYNAMO, requires=["seed-watch"], completed_by=UNSEEN,
          matters=WITH_THREADS),
    Patch("own-streams", "streams", after="torch", opt_in=True, requires=[OWN_BACKWARD],
          completed_by=[*UNSEEN, "streams-in-checkpoints", "streams-in-inductor"], matters=WITH_THREADS),
    Patch("streams-in-checkpoints", "streams", after="torch.utils.checkpoint", opt_in=True, requires=["own-streams"],
          matters=SUPPORT),
    Patch("streams-in-inductor", "streams", after="torch._inductor.inductor_prims", since="2.12", opt_in=True,
          requires=["own-streams"], matters=SUPPORT),
    Patch("thread-streams", "streams", after="torch", opt_in=True, requires=["own-streams"], matters=WITH_THREADS),
    Patch("random-streams", "dynamo", after=DYNAMO, opt_in=True,
          requires=["unseeded-streams", "own-streams", "python-rewinds"], completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("fullgraph-count", "dynamo", after=DYNAMO, since="2.11", until="2.15",
          requires=[SECOND_THREAD, "python-rewinds"], completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("compile-once", "dynamo", after=DYNAMO, requires=[SECOND_THREAD], completed_by=UNSEEN),
    Patch("warm-stances", "dynamo", after=DYNAMO, since="2.7", until="2.16", fault=Range("2.6", "2.16"),
          requires=[SECOND_THREAD, "compile-once", "python-rewinds"], completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("dying-entries", "dynamo", after=DYNAMO, since="2.6", until="2.16", completed_by=UNSEEN,
          matters=WITH_THREADS),
    Patch("dict-snapshots", "dynamo", after=DYNAMO, completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("changed-containers", "dynamo", after=DYNAMO, completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("imports-in-compiles", "dynamo", after=DYNAMO, requires=["import-order"], completed_by=UNSEEN,
          matters=WITH_THREADS),
    Patch("safe-reset", "dynamo", after=DYNAMO, since="2.7", until="2.16", fault=Range("2.5", "2.16"),
          requires=[SECOND_THREAD, "compile-once"], completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("reset-backends", "dynamo", after=DYNAMO, requires=[SECOND_THREAD], completed_by=UNSEEN,
          matters=WITH_THREADS),
    Patch("global-settings", "dynamo", after=DYNAMO, requires=[SECOND_THREAD], completed_by=UNSEEN),
    Patch("inductor-first-use", "dynamo", after="torch._inductor.pattern_matcher"),
    Patch("inductor-lowering", "dynamo", after="torch._inductor.graph", completed_by=UNSEEN),
    Patch("late-pools", "dynamo", after="torch._inductor.async_compile", completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("aot-switches", "autograd", after=AOT, requires=["dynamo-sees-originals", SECOND_THREAD],
          completed_by=UNSEEN),
    Patch("external-objects", "autograd", after=AOT, since="2.10", requires=[HELPERS], completed_by=UNSEEN,
          matters=WITH_THREADS),
    Patch("backward-once", "autograd", after=AOT, requires=[OWN_BACKWARD, SECOND_THREAD, HELPERS],
          completed_by=UNSEEN),
    Patch("shared-autocast", "autograd", after="torch", completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("profiler-labels", "autograd", after="torch", completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("one-profile", "autograd", after="torch", opt_in=True, completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("first-vmap", "autograd", after="torch._functorch.predispatch", since="2.9", until="2.13",
          completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("hook-numbers", "autograd", after="torch", python=lambda: not gil.is_on(), completed_by=UNSEEN,
          matters=WITH_THREADS),
    Patch("export-state", "export", after=EXPORT, requires=[OWN_BACKWARD], completed_by=UNSEEN),
    Patch("buffer-hooks", "export", after=EXPORT, completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("export-builtins", "export", after="torch._export.non_strict_utils", since="2.8",
          requires=["dynamo-sees-originals", HELPERS], completed_by=UNSEEN),
    Patch("export-load", "export", after=SERDE, table=GLOBALS, completed_by=UNSEEN),
    Patch("export-save", "export", after=SERDE, completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("export-own-code", "export", after=DYNAMO, until="2.10",
          requires=[SECOND_THREAD, "compile-once"], completed_by=UNSEEN),
    Patch("export-keeps-caches", "export", after="torch._dynamo.functional_export", since="2.10",
          requires=[SECOND_THREAD, "compile-once", HELPERS], completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("operator-kernels", "export", after=AOT, requires=[OWN_BACKWARD], completed_by=UNSEEN),
    Patch("torchscript-turns", "export", after="torch", requires=[HELPERS], completed_by=UNSEEN),
    Patch("onnx-torchscript", "export", after="torch.onnx", requires=["torchscript-turns"], completed_by=UNSEEN),
    Patch("onnx-flag", "export", after="torch.onnx._internal.exporter._flags", since="2.8", table=GLOBALS,
          completed_by=UNSEEN),
    Patch("onnx-translation", "export", after="torch.onnx._internal.exporter._core", completed_by=UNSEEN),
    Patch("fork-child", "process", after=DYNAMO, matters=WITH_THREADS),
    Patch("switch-interval", "process", after=DYNAMO, requires=[SECOND_THREAD], completed_by=UNSEEN,
          matters=WITH_THREADS),
    Patch("source-parsing", "process", after="torch", completed_by=UNSEEN,
          python=lambda: (3, 11) <= sys.version_info < (3, 11, 8)),
    Patch("frame-evaluator", "process", after=DYNAMO, python=lambda: not gil.is_on(), completed_by=UNSEEN),
    Patch("sparse-checks", "process", after="torch", completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("sparse-loads", "process", after="torch", until="2.15", matters=WITH_THREADS),
    Patch("extension-builds", "process", after="torch.utils.cpp_extension", completed_by=UNSEEN),
    Patch("fake-device-guard", "cuda", after="torch", since="2.10", until="2.12", completed_by=UNSEEN),
    # Every `torch.cuda.device` block would pay for it, and only libraries that call the driver need it.
    Patch("cuda-context", "cuda", after="torch", since="2.11", until="2.12", fault=Range("2.5", None), opt_in=True,
          completed_by=UNSEEN, matters=WITH_THREADS),
    # These two have been run on a GPU with torch 2.11 only.
    Patch("cuda-captures", "cuda", after="torch", since="2.11", until="2.12", fault=Range("2.5", None),
          requires=[HELPERS], completed_by=UNSEEN),
    Patch("cuda-graphs", "cuda", after="torch._inductor.cudagraph_trees", since="2.11", until="2.12",
          fault=Range("2.5", None), requires=["cuda-captures", OWN_BACKWARD, SECOND_THREAD], completed_by=UNSEEN,
          matters=WITH_THREADS),
    # The warning comes second, so that it hears only the calls that still use graphs.
    Patch("graphs-on-one-thread", "cuda", after="torch._inductor.cudagraph_trees", opt_in=True,
          requires=[OWN_BACKWARD, SECOND_THREAD], completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("cuda-graphs-warning", "cuda", after="torch._inductor.cudagraph_trees", matters=WITH_THREADS),
    Patch("triton-autotune", "libraries", after="triton.runtime.autotuner", matters=WITH_THREADS),
    Patch("transformers-flex-cache", "libraries", after="transformers.integrations.flex_attention",
          completed_by=UNSEEN, matters=WITH_THREADS),
    Patch("transformers-loading", "libraries", after="transformers.modeling_utils",
          requires=[HELPERS], completed_by=DISPATCHERS),
    Patch("diffusers-loading", "libraries", after="diffusers.models.modeling_utils",
          requires=[HELPERS], completed_by=DISPATCHERS),
    Patch("accelerate-loading", "libraries", after="accelerate.big_modeling",
          requires=[HELPERS], completed_by=DISPATCHERS),
    Patch("peft-loading", "libraries", after="peft.utils.integrations", requires=[HELPERS], completed_by=DISPATCHERS),
    Patch("transformers-classes", "libraries", after="transformers.monkey_patching",
          requires=[HELPERS], completed_by=UNSEEN),
    Patch("library-import-order", "libraries", after="torch", requires=["import-order"], matters=WITH_THREADS),
    Patch("transformers-imports", "libraries", after="transformers.utils.import_utils", table=LAZY_IMPORTS,
          matters=WITH_THREADS),
    Patch("diffusers-imports", "libraries", after="diffusers.utils.import_utils", table=LAZY_IMPORTS,
          matters=WITH_THREADS),
    Patch("torchrec-tracing-flag", "libraries", after="torchrec.fx.tracer", completed_by=UNSEEN),
    Patch("peft-adapters", "libraries", after="peft.peft_model", opt_in=True,
          requires=[OWN_BACKWARD, HELPERS], completed_by=UNSEEN),
    Patch("fast-tokenizers", "libraries", after="transformers.tokenization_utils_base", opt_in=True,
          requires=[HELPERS], completed_by=UNSEEN),
    Patch("diffusers-pipelines", "libraries", after="diffusers.pipelines.pipeline_utils", opt_in=True,
          requires=[HELPERS], completed_by=UNSEEN),
]
# fmt: on

# What TORCHFIX_FX_ONLY=core stands for, with all that these need.
CORE = ("fx-tracing-flag", "fx-hooks", "transformers-flex-cache", "mock-patch")
# Opt-in patches that one name turns on together.
GROUPS = {"shared-models": ("peft-adapters", "fast-tokenizers", "diffusers-pipelines", "steady-compiles")}


def guard_for(getter: str) -> Patch:
    """The patch for one `module:function` entry of TORCHFIX_FX_GUARD."""
    module = getter.partition(":")[0]
    return Patch(f"guard:{getter}", "libraries", after=module, table="libraries.guard", completed_by=UNSEEN)
