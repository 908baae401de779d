"""The process-wide state that has to be the same after the stress test as before it."""

from __future__ import annotations

import builtins
import math
import os

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def snapshot() -> dict[str, object]:
    return {
        **{f"nn.Module.{name}": value for name, value in vars(torch.nn.Module).items()},
        **{f"math.{name}": value for name, value in vars(math).items() if callable(value)},
        "math's class": type(math) is type(os),
        "max and min": (builtins.max, builtins.min),
        "torch.cuda.set_rng_state": torch.cuda.set_rng_state,
        "backends": (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        "anomaly detection": torch.is_anomaly_enabled(),
        "default dtype": torch.get_default_dtype(),
        "FX tracing": (torch.fx._symbolic_trace.is_fx_tracing(), torch.fx._symbolic_trace.CURRENT_PATCHER),
        "node metadata": (
            torch.fx.traceback.has_preserved_node_meta(),
            dict(torch.fx.traceback.current_meta),
        ),
        "is_compiling": torch.compiler.is_compiling(),
        "dispatch mode": is_in_torch_dispatch_mode(),
        "code loader": torch.fx.graph_module._forward_from_src,
        "linear's kernels": dict(torch.ops.aten.linear.default.py_kernels),
        "Dynamo's config": torch._dynamo.config.get_hash(),
        "AOTAutograd's config": torch._functorch.config.get_hash(),
        "initialisers": (torch.nn.init.uniform_, torch.linspace),
        "environment": dict(os.environ),
    }
