"""Has a compile in the background build its backward graph too.

Symptom: none on stock torch. Without this, the first backward pass would wait for a compile.
Cause: torch compiles a backward graph when it is first needed.
Upstream: not a fault of torch.
Remove: with background-worker.
"""

import copy
import sys
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target, context, for_the_program
from torchfix_fx.isolation import blocks
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.patches.autograd.compiled_functions import MODULE

CONFIG, AT_ONCE = "torch._functorch.config", "force_non_lazy_backward_lowering"


@context
def compiled_at_once() -> AroundHook:
    config = sys.modules[CONFIG]
    # A graph that reuses the memory of its saved tensors refuses retain_graph=True, which may yet be asked for.
    settings = {"donated_buffer": False} | ({AT_ONCE: True} if hasattr(config, AT_ONCE) else {})
    with config.patch(settings), Block({AT_ONCE: True}, reach="nobody"):
        yield


def _finish_the_graph(compiled_fn: object, aot_config: Any) -> AroundHook:
    function: Any = getattr(compiled_fn, "__self__", None)
    if blocks.own(AT_ONCE) and hasattr(function, "compiled_bw"):
        # The backward pass runs under the program's own setting, and then looks for this.
        function.metadata.bw_donated_idxs = []
        if function.compiled_bw is None:  # The setting is from torch 2.10.
            lazy = function._lazy_backward_info
            graph = copy.deepcopy(lazy.bw_module)
            function.compiled_bw = for_the_program(aot_config.bw_compiler, graph, lazy.placeholder_list)
    yield


def apply(edits: Edits) -> None:
    edits.surround(sys.modules[MODULE].RuntimeWrapper.post_compile)(_finish_the_graph)


TARGETS = [Target(f"{MODULE}:RuntimeWrapper.post_compile")]
