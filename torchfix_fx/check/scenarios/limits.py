"""Races that have no harmless fix in Python. docs/limits.md gives each one's cause and a workaround."""

from __future__ import annotations

import argparse
import inspect
import io
import warnings
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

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
from torchfix_fx.check.symptoms import COUNTS, WRONG_VALUES

GROUP = "limits"


@scenario(limit=True, symptom="backends are off")
def backends_off_during_export() -> None:
    before = (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled)
    with beside(activities.export):
        expect((torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled) == before, "backends are off")


@scenario(limit=True, symptom="FakeTensor|FunctionalTensor")
def fake_weights_during_export() -> None:
    layer = torch.nn.Linear(4, 4)
    expected = layer(X)
    with beside(lambda pause: torch.export.export(activities.Pausing(pause, layer), (X,), strict=False)):
        expect_close(layer(X), expected)


@scenario("export-keeps-caches", limit=True, symptom=COUNTS)
def strict_export_of_a_class_with_its_own_call() -> None:
    class Custom(activities.Pausing):
        def __call__(self, x: Any) -> Any:
            return super().__call__(x)

    model, call = Custom(bool), warm_call(activities.Pausing(bool))
    Task(lambda: torch.export.export(model, (X,), strict=True)).result()
    call()


@scenario(limit=True, symptom="no <class 'RuntimeError'>")
def nan_check_off_during_compile() -> None:
    torch.autograd.set_detect_anomaly(True)
    with beside(activities.compile_aot), expect_error(RuntimeError, "nan"):
        (torch.zeros(1, requires_grad=True).sqrt() * 0).sum().backward()


@scenario(limit=True, symptom=COUNTS)
def default_device_forces_recompile() -> None:
    def build_on_meta(pause: Pause) -> None:
        torch.set_default_device("meta")
        pause()
        torch.set_default_device(None)

    call = warm_call(lambda x: x + torch.ones(4))
    with beside(build_on_meta):
        call()


@scenario(limit=True, symptom=COUNTS)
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


@scenario(limit=True, symptom=COUNTS)
def crossed_stances() -> None:
    needs(hasattr(torch.compiler, "set_stance"), "set_stance")

    def force_eager(pause: Pause) -> None:
        with torch.compiler.set_stance("force_eager"):
            pause()

    call = warm_call()
    with beside(force_eager) as finish:
        force_eager(finish)
    call()


@scenario(limit=True, symptom="the filter is gone")
def warning_filter_added_during_compile() -> None:
    with beside(activities.compile_aot):
        warnings.filterwarnings("error", message="mine")
    expect(any(each[1] and each[1].pattern == "mine" for each in warnings.filters), "the filter is gone")


@scenario(limit=True, symptom="repeated itself")
def draws_repeat_without_random_streams() -> None:
    torch.manual_seed(0)
    with beside(activities.compile_backend):
        drawn = torch.rand(8)
    expect(not torch.equal(torch.rand(8), drawn), "torch.rand repeated itself")


@scenario(limit=True, symptom="computed in bfloat16")
def default_dtype_reaches_served_code() -> None:
    def load(pause: Pause) -> None:
        torch.set_default_dtype(torch.bfloat16)  # As from_pretrained(dtype=...) does while it builds a model.
        pause()
        torch.set_default_dtype(torch.float32)

    with beside(load):
        expect((torch.arange(4) / 7).dtype == torch.float32, "served code computed in bfloat16")


@scenario(limit=True, symptom="that of another mask")
def checkpointed_dropout_beside_other_draws() -> None:
    def train(pause: Pause) -> None:
        def layer(x: Any) -> Any:
            pause()
            return torch.nn.functional.dropout(x.clone(), 0.5)

        x = torch.ones(256, requires_grad=True)
        y = checkpoint(layer, x, use_reentrant=False)
        y.sum().backward()
        expect(torch.equal(x.grad, y.detach()), "the gradient is that of another mask")

    with beside(train):
        torch.rand(8)


@scenario(limit=True, symptom=WRONG_VALUES)
def seeded_trials_share_one_stream() -> None:
    def trial(pause: Pause, seed: int = 1) -> Any:
        torch.manual_seed(seed)
        pause()
        return torch.rand(4)

    alone = trial(bool)
    with beside(trial) as finish:
        trial(bool, seed=2)
        expect_close(finish(), alone)


@scenario(limit=True, symptom=WRONG_VALUES)
def functional_call_on_a_shared_module() -> None:
    def call_with_zeros(pause: Pause) -> None:
        model = activities.Pausing(pause, layer)
        torch.func.functional_call(model, {"layer.weight": torch.zeros(4, 4)}, (X,))

    layer = torch.nn.Linear(4, 4)
    expected = layer(X)
    with beside(call_with_zeros):
        expect_close(layer(X), expected)


@scenario(limit=True, symptom="flash attention stays off")
def crossed_attention_backends() -> None:
    def attend(pause: Pause) -> None:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            pause()

    with beside(attend) as finish:
        attend(finish)
    expect(torch.backends.cuda.flash_sdp_enabled(), "flash attention stays off")


@scenario(limit=True, symptom=WRONG_VALUES)
def crossed_forward_mode_derivatives() -> None:
    def derive(pause: Pause) -> None:
        _, slope = torch.func.jvp(lambda x: (pause(), x.sin())[1], (X,), (torch.ones(4),))
        expect_close(slope, X.cos())

    with beside(derive) as finish:
        derive(finish)


@scenario(limit=True, symptom="Weights only load failed")
def crossed_safe_globals() -> None:
    def load(pause: Pause) -> None:
        with torch.serialization.safe_globals([argparse.Namespace]):
            pause()
            torch.load(io.BytesIO(saved.getvalue()), weights_only=True)

    saved = io.BytesIO()
    torch.save(argparse.Namespace(), saved)
    with beside(load) as finish:
        load(finish)


@scenario(limit=True, symptom="an eager thread's backward was compiled")
def compiled_autograd_takes_other_backward_passes() -> None:
    from torch._dynamo import compiled_autograd

    def learn(pause: Pause) -> None:
        enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable
        with enable(lambda graph: (graphs.append(graph), graph)[1]):
            pause()

    graphs: list[Any] = []
    with beside(learn):
        X.clone().requires_grad_().exp().sum().backward()
    expect(not graphs, "an eager thread's backward was compiled")


@scenario(limit=True, symptom="a later thread has a limit")
def setting_made_on_a_loader_thread() -> None:
    Task(setattr, torch._dynamo.config, "cache_size_limit", 64).result()
    seen = Task(lambda: torch._dynamo.config.cache_size_limit).result()
    expect(seen == 64, f"a later thread has a limit of {seen}")
