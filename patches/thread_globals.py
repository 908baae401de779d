"""The patches that only give each thread its own value of a few globals.

Each row has the patch's description, the globals, each with the value that a new thread starts from, and the
functions whose shape it relies on.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

from torchfix_fx.editing import Target
from torchfix_fx.isolation.thread_values import as_found, empty, false, none, per_thread, seldom_true

FX, MAKE_FX = "torch.fx._symbolic_trace", "torch.fx.experimental.proxy_tensor"
LAZY, COMPILER, UTILS = "torch.fx._lazy_graph_module", "torch.compiler", "torch._dynamo.utils"
SERDE, ONNX = "torch._export.serde.serialize", "torch.onnx._internal.exporter._flags"


def _new_metrics(found: Any) -> object:
    return type(found)(on_exit=found._on_exit)


ROWS: dict[str, tuple[Any, ...]] = {
    "fx-tracing-flag": (
        """Makes FX's "a trace is running" flag per thread.

        Symptom: "Detected that you are using FX to symbolically trace a dynamo-optimized function", or a
            compiled function that silently runs eagerly, while another thread traces or compiles.
        Cause: every trace sets one global, and every compiled call reads it.
        Upstream: fixed in torch 2.14.
        Remove: with support for torch 2.13.""",
        Target(f"{FX}:_is_fx_tracing_flag", idle=seldom_true),
        Target(f"{FX}:is_fx_tracing", ""),
        Target(f"{FX}:is_fx_symbolic_tracing", "", since="2.9"),
        Target(f"{FX}:Tracer.trace", "self, root, concrete_args"),
    ),
    "make-fx-state": (
        """Gives each thread's make_fx its own tracer and decomposition table.

        Symptom: a graph, or the branches of its torch.cond, is traced with another thread's decompositions.
        Cause: proxy_tensor keeps the running trace in globals.
        Upstream: the table is per thread from torch 2.12; the tracer is not.
        Remove: when make_fx keeps its tracer per thread too.""",
        Target(f"{MAKE_FX}:_CURRENT_MAKE_FX_TRACER", idle=none),
        Target(f"{MAKE_FX}:CURRENT_DECOMPOSITION_TABLE", until="2.12", idle=empty),
        Target(f"{MAKE_FX}:ORIGINAL_ATEN", until="2.12", idle=none),
        Target(f"{MAKE_FX}:_set_make_fx_tracer", "tracer"),
        Target(f"{MAKE_FX}:decompose", "decomposition_table", until="2.12"),
    ),
    "graph-module-state": (
        """Keeps a compile's special way of building GraphModules from applying to other threads' GraphModules.

        Symptom: a GraphModule built while another thread compiles can never be compiled, or comes out lazy.
        Cause: a compile swaps FX's code loader for one that marks the code as skipped, and sets global flags.
        Upstream: no report known.
        Remove: when Dynamo marks only its own graphs.""",
        Target("torch.fx.graph_module:_forward_from_src", "src, globals, co_fields", idle=as_found),
        Target(f"{LAZY}:_use_lazy_graph_module_flag", idle=false),
        Target(f"{LAZY}:_force_skip_lazy_graph_module_flag", idle=false),
        Target("torch._dynamo.convert_frame:fx_forward_from_src_skip_result"),
        Target(f"{LAZY}:_use_lazy_graph_module", "should_use"),
    ),
    "compiling-flags": (
        """Makes torch.compiler.is_compiling() and is_exporting() per thread.

        Symptom: eager code takes its compile-time branches, and torch.compile returns functions uncompiled,
            while another thread exports or compiles.
        Cause: both functions read globals.
        Upstream: fixed in torch 2.16.
        Remove: with support for torch 2.15.""",
        Target(f"{COMPILER}:_is_compiling_flag", idle=seldom_true),
        Target(f"{COMPILER}:_is_exporting_flag", since="2.7", idle=seldom_true),
        Target(f"{COMPILER}:_is_non_strict_tracing_flag", since="2.12", idle=seldom_true),
        Target(f"{COMPILER}:is_compiling", ""),
        Target(f"{COMPILER}:is_exporting", "", since="2.7"),
    ),
    "skip-rules": (
        """Keeps Dynamo's skip rules in force on other threads while one compile sets them aside.

        Symptom: torch's own frames, such as those of nn.Module.__call__, are compiled, and the model is compiled
            twice.
        Cause: a compile sets a global to inline everything, and other threads read it before they take the lock.
        Upstream: no report known.
        Remove: when Dynamo keeps its "inline everything" flag per thread.""",
        Target("torch._dynamo.trace_rules:_force_inline_flag", idle=false),
        Target("torch._dynamo.trace_rules:_force_inline", ""),
    ),
    "compile-metrics": (
        """Gives each thread its own record of compile metrics.

        Symptom: "Metric(s) ... have already been set in the current context" when a first backward overlaps
            another compile.
        Cause: one MetricsContext serves the whole process, and backward compiles run outside the compile lock.
        Upstream: fixed in torch 2.11.
        Remove: with support for torch 2.10.""",
        Target(f"{UTILS}:_METRICS_CONTEXT", idle=_new_metrics),
        Target(f"{UTILS}:_RUNTIME_METRICS_CONTEXT", since="2.7", idle=_new_metrics),
        Target(f"{UTILS}:_METRICS_CONTEXT._on_exit"),
        Target(f"{UTILS}:get_metrics_context", ""),
    ),
    "export-load": (
        """Lets threads run torch.export.load at the same time.

        Symptom: "_CURRENT_DESERIALIZER is already set", or a bare AssertionError.
        Cause: the running deserializer is a global.
        Upstream: https://github.com/pytorch/pytorch/issues/195099
        Remove: when every supported release has the upstream fix.""",
        Target(f"{SERDE}:_CURRENT_DESERIALIZER", idle=none),
        Target(f"{SERDE}:_reconstruct_fake_tensor", "serialized_tensor_meta, is_parameter"),
    ),
    "onnx-flag": (
        """Makes torch.onnx.is_in_onnx_export() per thread, for the exporter that is built on torch.export.

        Symptom: a model silently exports another graph, or takes its export path in eager code.
        Cause: every export sets one global, and the first to end clears it.
        Upstream: no report known.
        Remove: when the exporter keeps that flag per thread.""",
        Target(f"{ONNX}:_is_onnx_exporting", idle=false),
        Target(f"{ONNX}:set_onnx_exporting_flag", "func"),
    ),
}


def row(name: str) -> SimpleNamespace:
    description, *targets = ROWS[name]
    return SimpleNamespace(__doc__=description, TARGETS=targets, apply=partial(per_thread, targets=targets))
