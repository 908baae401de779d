"""Keeps the Python side of dispatch modes per thread, as their C++ stack already is.

Symptom: functions are skipped by Dynamo for good, or a mode is reported active for good, after another
    thread used a TorchDispatchMode; export fails beside a compile; a fake kernel gets the wrong context.
Cause: the "in a mode" flags, the pre-dispatch mode stack and the fake kernel's context are globals.
Upstream: Dynamo stopped reading the flags in torch 2.11; the rest remains.
Remove: when all three are per thread upstream.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits

MODES = "torch.utils._python_dispatch"
FLAGS = (
    "_is_in_torch_dispatch_mode",
    "_is_in_non_infra_torch_dispatch_mode",
    "_is_in_any_mode_without_ignore_compile_internals",
)


def apply(edits: Edits) -> None:
    modes, ops, fake = (sys.modules[name] for name in (MODES, "torch._ops", "torch._library.fake_impl"))
    edits.per_thread(modes, **{flag: bool for flag in FLAGS if hasattr(modes, flag)})
    edits.per_thread(ops, _mode_stack_state_for_pre_dispatch=ops._ModeStackStateForPreDispatch)
    edits.per_thread(fake, global_ctx_getter=lambda: fake.get_none)


TARGETS = [
    Target(f"{MODES}:_is_in_torch_dispatch_mode"),
    Target(f"{MODES}:is_in_torch_dispatch_mode", "include_infra_modes"),
    Target(f"{MODES}:TorchDispatchMode.__enter__", "self"),
    Target(f"{MODES}:TorchDispatchMode.__exit__", "self, exc_type, exc_val, exc_tb"),
    Target("torch._ops:mode_stack_state_for_pre_dispatch", ""),
    Target("torch._library.fake_impl:set_ctx_getter", "ctx_getter"),
    Target("torch._library.fake_impl:get_none", ""),
]
