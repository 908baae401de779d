"""Keeps the Python side of dispatch modes per thread, as their C++ stack already is.

Symptom: functions are skipped by Dynamo for good, or a mode is reported active for good, after another
    thread used a TorchDispatchMode; export fails beside a compile; a fake kernel gets the wrong context.
Cause: the "in a mode" flags, the pre-dispatch mode stack and the fake kernel's context are globals.
Upstream: Dynamo stopped reading the flags in torch 2.11; the rest remains.
Remove: when torch keeps those flags, that stack and that context per thread.

A mode saves the flags to restore on itself. Threads may share a mode, so what it saves has to be per thread too.
"""

import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.editing.probe import resolve
from torchfix_fx.isolation.shared_managers import OwnFlagStack
from torchfix_fx.isolation.thread_values import empty, false, per_thread

MODES, FAKE_KERNELS = "torch.utils._python_dispatch", "torch._library.fake_impl"


def apply(edits: Edits) -> None:
    per_thread(edits, TARGETS)
    mode = sys.modules[MODES].TorchDispatchMode
    for method in (mode.__init__, mode._lazy_init_old_dispatch_mode_flags):
        edits.redirect(method, {"deque": OwnFlagStack})


TARGETS = [
    Target(f"{MODES}:_is_in_torch_dispatch_mode", idle=false),
    Target(f"{MODES}:_is_in_non_infra_torch_dispatch_mode", idle=false),
    Target(f"{MODES}:_is_in_any_mode_without_ignore_compile_internals", since="2.9", idle=false),
    Target("torch._ops:_mode_stack_state_for_pre_dispatch", idle=empty),
    Target(f"{FAKE_KERNELS}:global_ctx_getter", idle=lambda _: resolve(f"{FAKE_KERNELS}:get_none")),
    Target(f"{MODES}:is_in_torch_dispatch_mode", "include_infra_modes"),
    Target(f"{MODES}:TorchDispatchMode._lazy_init_old_dispatch_mode_flags", "self"),
    Target(f"{MODES}:TorchDispatchMode.__enter__", "self"),
    Target(f"{MODES}:TorchDispatchMode.__exit__", "self, exc_type, exc_val, exc_tb"),
    Target("torch._ops:mode_stack_state_for_pre_dispatch", ""),
    Target(f"{FAKE_KERNELS}:set_ctx_getter", "ctx_getter"),
    Target(f"{FAKE_KERNELS}:get_none", ""),
]
