"""Lets a thread build a module with buffers while another exports.

Symptom: "OrderedDict mutated during iteration" from register_buffer.
Cause: export adds a global hook for buffers and removes it, while other threads walk those hooks.
Upstream: no report known.
Remove: when export hooks only its own module.
"""

import sys
from collections.abc import Callable

from torchfix_fx.editing import Edits, Target, mentions

MODULE, HOOKS = "torch.nn.modules.module", "_global_buffer_registration_hooks"


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]

    def snapshot() -> list[Callable[..., object]]:
        return list(getattr(module, HOOKS).values())

    for function in (module.Module.register_buffer, module.Module.__setattr__):
        if mentions(function, HOOKS):
            edits.redirect(function, {f"{HOOKS}.values": snapshot})


TARGETS = [Target(f"{MODULE}:{HOOKS}"), Target(f"{MODULE}:Module.register_buffer", "self, name, tensor, .*")]
