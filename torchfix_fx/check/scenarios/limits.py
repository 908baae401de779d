"""Races that have no harmless fix in Python. docs/limits.md gives each one's cause and a workaround."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch

from torchfix_fx.check.harness import (
    Backend,
    Pause,
    Task,
    beside,
    expect,
    expect_close,
    expect_error,
    needs,
    scenario,
    warm_call,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import X


@scenario(limit=True)
def backends_off_during_export() -> None:
    before = (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled)
    with beside(activities.export):
        expect((torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled) == before, "backends are off")


@scenario(limit=True)
def fake_weights_during_export() -> None:
    layer = torch.nn.Linear(4, 4)
    expected = layer(X)
    with beside(lambda pause: torch.export.export(activities.Pausing(pause, layer), (X,), strict=False)):
        expect_close(layer(X), expected)


@scenario(limit=True)
def strict_export_of_a_class_with_its_own_call() -> None:
    class Custom(activities.Pausing):
        def __call__(self, x: Any) -> Any:
            return super().__call__(x)

    model, call = Custom(bool), warm_call(activities.Pausing(bool))
    Task(lambda: torch.export.export(model, (X,), strict=True)).result()
    call()


@scenario(limit=True)
def nan_check_off_during_compile() -> None:
    torch.autograd.set_detect_anomaly(True)
    with beside(activities.compile_aot), expect_error(RuntimeError, "nan"):
        (torch.zeros(1, requires_grad=True).sqrt() * 0).sum().backward()


@scenario(limit=True)
def default_device_forces_recompile() -> None:
    def build_on_meta(pause: Pause) -> None:
        torch.set_default_device("meta")
        pause()
        torch.set_default_device(None)

    call = warm_call(lambda x: x + torch.ones(4))
    with beside(build_on_meta):
        call()


@scenario(limit=True)
def isolated_function_recompiles() -> None:
    needs("isolate_recompiles" in inspect.signature(torch.compile).parameters, "isolate_recompiles")
    backend, pauses = Backend(), list[Pause]()
    at_break = torch.compiler.disable(lambda: pauses.pop()())

    def isolated(function: Any) -> Any:
        compiled = torch.compile(function, backend=backend, isolate_recompiles=True)
        return lambda pause: (pauses.append(pause), compiled(X))

    first, second = isolated(lambda x: (at_break(), x.cos())[1]), isolated(lambda x: (at_break(), x.sin())[1])
    first(bool), second(bool)
    with beside(first) as finish:
        second(finish)
    backend.expect(compiles=2, runs=4)


@scenario(limit=True)
def crossed_stances() -> None:
    needs(hasattr(torch.compiler, "set_stance"), "set_stance")

    def force_eager(pause: Pause) -> None:
        with torch.compiler.set_stance("force_eager"):
            pause()

    call = warm_call()
    with beside(force_eager) as finish:
        force_eager(finish)
    call()


@scenario(limit=True)
def warning_filter_added_during_compile() -> None:
    with beside(activities.compile_aot):
        warnings.filterwarnings("error", message="mine")
    expect(any(each[1] and each[1].pattern == "mine" for each in warnings.filters), "the filter is gone")


@scenario(limit=True)
def draws_repeat_without_random_streams() -> None:
    with beside(activities.compile_backend):
        drawn = torch.rand(8)
    expect(not torch.equal(torch.rand(8), drawn), "torch.rand repeated itself")
