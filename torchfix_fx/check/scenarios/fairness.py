"""A thread that the package makes wait gets its turn."""

from __future__ import annotations

import threading
import types
from typing import Any

import torch

from torchfix_fx.check.harness import Backend, Task, expect, expect_close, needs, scenario, wait
from torchfix_fx.check.scenarios.activities import X
from torchfix_fx.check.symptoms import CRASH, EXPORT_STATE, SPOILT_COMPILE

GROUP = "capture"


@scenario("export-compile-lock", symptom=f"{SPOILT_COMPILE}|{EXPORT_STATE}|{CRASH}")
def strict_export_gets_its_turn_among_compiles() -> None:
    """Each compile keeps Dynamo's lock until the export stands still, so only the export's waits let one by."""
    needs(torch.__version__ >= "2.10", "strict export without the compile lock")

    def double(x: Any) -> Any:
        return x * 2

    def hold_the_lock() -> None:
        compiling.set()
        exporter.wait_until_inside("export")

    def compile_until_exported() -> None:
        while exporter.thread.is_alive() and len(backend.compiles) < too_many:
            unseen = types.FunctionType(double.__code__.replace(), globals())
            expect_close(torch.compile(unseen, backend=backend)(X), X * 2)

    def export_after(event: threading.Event) -> Any:
        wait(event)
        return torch.export.export(torch.nn.Tanh(), (X,), strict=True)

    torch.export.export(torch.nn.Tanh(), (X,), strict=True)  # The first one imports a lot.
    compiling, backend, too_many = threading.Event(), Backend(on_compile=hold_the_lock), 40
    exporter = Task(export_after, compiling)
    for compiler in [Task(compile_until_exported) for _ in range(3)]:
        compiler.result()
    expect_close(exporter.result().module()(X), X.tanh())
    expect(len(backend.compiles) < too_many, f"{len(backend.compiles)} compiles went ahead of one export")
