"""Keeps the way a compile builds its GraphModules to the compiling thread.

Symptom: a GraphModule built while another thread compiles can never be compiled, or comes out lazy.
Cause: a compile swaps FX's code loader for one that marks the code as skipped, and sets global flags.
Upstream: no report known.
Remove: when Dynamo marks only its own graphs.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits


def apply(edits: Edits) -> None:
    graph_module, lazy = sys.modules["torch.fx.graph_module"], sys.modules["torch.fx._lazy_graph_module"]
    load_code = graph_module._forward_from_src
    edits.per_thread(graph_module, _forward_from_src=lambda: load_code)
    edits.per_thread(lazy, _use_lazy_graph_module_flag=bool, _force_skip_lazy_graph_module_flag=bool)


TARGETS = [
    Target("torch.fx.graph_module:_forward_from_src", "src, globals, co_fields"),
    Target("torch.fx._lazy_graph_module:_use_lazy_graph_module", "should_use"),
    Target("torch._dynamo.convert_frame:fx_forward_from_src_skip_result"),
]
