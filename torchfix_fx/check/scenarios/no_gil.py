"""Races that only free-threaded Python has. They are inside C code, which no event can pause, so a scenario repeats."""

from __future__ import annotations

import ctypes
import time
from typing import Any

import torch

from torchfix_fx.check.harness import WAIT_SECONDS, expect, in_parallel, needs, scenario
from torchfix_fx.isolation import gil

GROUP = "compiling"
SECONDS = 3.0


def _evaluator() -> int:
    """The address of the function that Python runs frames with."""
    interpreter = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Get", ctypes.pythonapi))
    getter = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    return int(getter(("_PyInterpreterState_GetEvalFrameFunc", ctypes.pythonapi))(interpreter()))


@scenario("frame-evaluator", symptom="warm calls ran uncompiled")
def warm_calls_stay_compiled_without_the_gil() -> None:
    def step(x: Any) -> Any:
        outside()
        return x + 1, torch.compiler.is_dynamo_compiling()

    def count_eager_calls(_: int) -> int:
        x, deadline, count = torch.ones(1), time.monotonic() + SECONDS, 0
        while time.monotonic() < deadline:
            count += not compiled(x)[1]
        return count

    needs(not gil.is_on(), "free threading")
    outside, compiled = torch.compiler.disable(lambda: None), torch.compile(step, backend="eager")
    compiled(torch.ones(1))
    usual_evaluator = _evaluator()
    eager_calls = sum(in_parallel(count_eager_calls, 2))
    expect(not eager_calls, f"{eager_calls} warm calls ran uncompiled")
    deadline = time.monotonic() + WAIT_SECONDS
    while _evaluator() != usual_evaluator:
        expect(time.monotonic() < deadline, "Dynamo's evaluator, which slows all Python, has stayed")
        time.sleep(0.01)
