"""Lets threads script, trace and load TorchScript at the same time, by taking turns.

Symptom: "Can't redefine method", a class that "already exists", or a crash.
Cause: every scripted module is compiled into one C++ compilation unit, which has no lock.
Upstream: no report known.
Remove: when torch drops TorchScript.

Scripting and tracing run the user's code throughout, so they hold the lock across it. A load reads its file first.
"""

from collections.abc import Callable
from typing import Any

import torch

from torchfix_fx.editing import Edits, Target, for_the_program
from torchfix_fx.isolation import lock_order
from torchfix_fx.isolation.locks import Lock

lock = Lock(lock_order.TORCHSCRIPT, lends_at_once=False)


def _in_turn(owner: object, name: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with lock.hold(patch="torchscript-turns"):
            return for_the_program(getattr(owner, name), *args)

    return call


def apply(edits: Edits) -> None:
    jit = torch.jit  # torch 2.16 has these under their private names only.
    edits.surround(jit._script.script)(lock.around())
    edits.surround(jit._trace.trace_module)(lock.around())
    steps = {
        f"torch._C.{name}": _in_turn(torch._C, name)
        for name in ("import_ir_module", "import_ir_module_from_buffer")
    }
    edits.redirect(
        jit._serialization.load, {**steps, "wrap_cpp_module": _in_turn(jit._serialization, "wrap_cpp_module")}
    )


TARGETS = [
    Target("torch.jit._script:script", "obj.*"),
    Target("torch.jit._serialization:load", "f, .*"),
    Target("torch.jit._trace:trace_module", "mod, inputs.*"),
]
