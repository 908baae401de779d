"""Lets a thread free an object that a cached graph is guarded on, while another thread recompiles.

Symptom: a compiled call fails with a KeyError, whose key is id(None).
Cause: to explain a recompile, Dynamo reads each cache entry's guards and then its code. If a guarded object is
    freed in between, the entry is invalidated, and its code is None.
Upstream: fixed in torch 2.16.
Remove: with support for torch 2.15.
"""

import sys

from torchfix_fx.editing import AroundHook, Edits, Return, Target

MODULE = "torch._dynamo.guards"


def apply(edits: Edits) -> None:
    guards = sys.modules[MODULE]

    @edits.surround(guards.get_guard_fail_reason)
    def explain_a_dying_entry(guard_manager: object, code: object, compile_id: object) -> AroundHook:
        if code is None and not isinstance(guard_manager, guards.DeletedGuardManagerWrapper):
            return Return(f"{compile_id}: another thread has freed an object that this entry guards")
        yield
        return None


TARGETS = [
    Target(f"{MODULE}:get_guard_fail_reason", "guard_manager, code, f_locals, compile_id.*"),
    Target(f"{MODULE}:DeletedGuardManagerWrapper"),
]
