"""From torch 2.10 a strict export resets Dynamo. What that revives is revived beside other threads too."""

from __future__ import annotations

from typing import Any

import torch

from torchfix_fx.check.harness import Backend, Task, expect, expect_close, needs, scenario, warm_call
from torchfix_fx.check.scenarios.activities import X

GROUP = "harmless"


def _compile_on_two_threads() -> None:
    needs(torch.__version__ >= "2.10", "reset in a strict export")
    warm_call(lambda x: x.sin())
    Task(warm_call, lambda x: x.cos()).result()


def _export_strictly() -> None:
    expect_close(torch.export.export(torch.nn.Tanh(), (X,), strict=True).module()(X), X.tanh())


def _compiles_again_after_its_limit(limit: int) -> None:
    backend = Backend()
    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=False)
    for size in range(2, limit + 4):
        compiled(torch.ones(size))
    backend.expect(compiles=limit, runs=limit)
    _export_strictly()
    expect_close(compiled(torch.ones(50)), torch.full((50,), 2.0))
    backend.expect(compiles=limit + 1, runs=limit + 1)


@scenario()
def strict_export_revives_a_function_past_its_limit() -> None:
    _compile_on_two_threads()
    torch._dynamo.config.recompile_limit = 3
    _compiles_again_after_its_limit(3)


@scenario()
def strict_export_revives_a_function_past_the_accumulated_limit() -> None:
    _compile_on_two_threads()
    torch._dynamo.config.accumulated_recompile_limit = 3
    _compiles_again_after_its_limit(3)


@scenario()
def strict_export_forgets_automatic_dynamic_shapes() -> None:
    def compiles_dynamic(x: Any) -> bool:
        compiles = len(backend.compiles)
        expect_close(compiled(x), x + 1)
        expect(len(backend.compiles) == compiles + 1, "a new kind of input was not compiled")
        return any(isinstance(each, torch.SymInt) for each in backend.compiles[-1])

    _compile_on_two_threads()
    backend = Backend()
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    expect(not compiles_dynamic(torch.ones(2)), "the first size is dynamic")
    expect(compiles_dynamic(torch.ones(3)), "the second size is static")
    _export_strictly()
    expect(not compiles_dynamic(torch.ones(5, dtype=torch.float64)), "the sizes from before still count")
