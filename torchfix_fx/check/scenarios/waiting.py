"""The package's locks and waits cause no deadlock and no stall, and change nothing else."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from typing import Any
from unittest import mock

import torch

from torchfix_fx.check.harness import (
    WAIT_SECONDS,
    Backend,
    Pause,
    Task,
    beside,
    checked_call,
    expect,
    expect_close,
    in_parallel,
    library,
    needs,
    scenario,
)
from torchfix_fx.check.scenarios import activities
from torchfix_fx.check.scenarios.activities import Pausing, X, pausing_at

GROUP = "harmless"
CHANCE_SECONDS = 1.0  # How long a waiter is given to do what it must not. Running out of it is a pass.


@contextlib.contextmanager
def _nobody_gives_up() -> Iterator[None]:
    """A wait of ours that can't end gives up with a warning, and the program then looks healthy."""
    logger, handler = logging.getLogger("torchfix_fx"), BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    expect(not handler.buffer, " ".join(record.getMessage() for record in handler.buffer))


def _export_strictly() -> None:
    expect_close(torch.export.export(torch.nn.Tanh(), (X,), strict=True).module()(X), X.tanh())


@scenario()
def strict_export_waits_for_a_thread_that_compiles() -> None:
    needs(torch.__version__ >= "2.10", "strict export without the compile lock")

    @torch.compiler.assume_constant_result
    def measure_gain() -> int:
        Task(first_call).result()
        return 3

    class Amplifier(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            return x * measure_gain()

    first_call = checked_call()
    with _nobody_gives_up():
        expect_close(torch.export.export(Amplifier(), (X,), strict=True).module()(X), X * 3)


@scenario()
def reset_meets_the_reset_of_a_strict_export() -> None:
    needs(torch.__version__ >= "2.10", "reset in a strict export")

    def is_reset(frame: types.FrameType) -> bool:
        return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch._dynamo", "reset")

    def reset_on_another_thread() -> None:
        resets.append(Task(torch.compiler.reset))
        resets[0].wait_until_inside("reset")

    resets: list[Task] = []
    with _nobody_gives_up():
        with pausing_at(reset_on_another_thread, is_reset):
            _export_strictly()
        expect(resets, "the export of the only compiling thread made no reset")
        resets[0].result()


@scenario()
def compile_after_a_reset_does_not_sleep() -> None:
    class Squash:
        def apply(self, x: Any) -> Any:
            return x.tanh()

    def compile_and_reset() -> None:
        expect_close(compiled(Squash, X), X.tanh())
        torch.compiler.reset()

    backend = Backend()
    compiled = torch.compile(lambda kind, x: kind().apply(x), backend=backend)
    gc.disable()  # What the reset drops then lingers, as it does between collections.
    with mock.patch("time.sleep", wraps=time.sleep) as sleep:
        for pool in [ThreadPoolExecutor(1), ThreadPoolExecutor(1)] * 2:
            pool.submit(compile_and_reset).result(WAIT_SECONDS)
    expect(not sleep.called, f"the compiles slept {sleep.call_count} times")
    backend.expect(compiles=4, runs=4)


@scenario()
def compiled_call_repeats_a_setting_beside_a_compile() -> None:
    @contextlib.contextmanager
    def section() -> Iterator[None]:  # Dynamo is offered this frame each time that it resumes.
        yield

    def step(x: Any, setting: str) -> Any:
        for _ in range(2):
            torch._dynamo.graph_break()  # In a loop, it leaves the whole frame to run eagerly.
            with section():
                if setting == "precision":
                    torch.set_float32_matmul_precision("highest")
                elif setting == "dtype":
                    torch.set_default_dtype(torch.float32)
                elif setting == "determinism":
                    torch.use_deterministic_algorithms(False)
                elif setting == "tf32":
                    torch.backends.cuda.matmul.allow_tf32 = False
            x = x * 2
        return x

    compiled = torch.compile(step, backend="eager")
    expect_close(compiled(X, "none"), X * 4)
    for setting in ("precision", "dtype", "determinism", "tf32"):
        with _nobody_gives_up():
            with beside(activities.compile_backend):
                call = Task(compiled, X, setting)
                call.wait_until_inside("step")
            expect_close(call.result(), X * 4)


@scenario()
def load_waits_for_a_helper_that_loads() -> None:
    transformers = library("transformers")
    base: Any = transformers.GPT2Model

    def load_companion() -> Any:
        return base.from_pretrained(folder, torch_dtype=torch.float64)

    class WithCompanion(base):
        def __init__(self, config: Any) -> None:
            companions.append(Task(load_companion).result())
            defaults.append(torch.get_default_dtype())
            super().__init__(config)

    companions, defaults = list[Any](), list[object]()
    saved = base(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, n_positions=4, vocab_size=4))
    with tempfile.TemporaryDirectory() as folder, _nobody_gives_up():
        saved.save_pretrained(folder)
        model = WithCompanion.from_pretrained(folder, torch_dtype=torch.bfloat16)
    expect(defaults == [torch.bfloat16], f"after the helper's load the parent's default was {defaults}")
    dtypes = (model.dtype, companions[0].dtype)
    expect(dtypes == (torch.bfloat16, torch.float64), f"the loads gave {dtypes}")
    expect_close(model.wte.weight.detach(), saved.wte.weight.detach().bfloat16())
    if not transformers.__version__.startswith("4."):  # There the parent's block leaves it on meta.
        expect_close(companions[0].wte.weight.detach(), saved.wte.weight.detach().double())
    expect(torch.get_default_dtype() == torch.float32, f"the default is left at {torch.get_default_dtype()}")


# torch 2.16 has TorchScript under its private names only.
def _trace_to_torchscript(pause: Pause) -> None:
    model = Pausing(pause)
    expect_close(torch.jit._trace.trace(model, X, check_trace=False)(X), model.layer(X))


def _saved_torchscript() -> bytes:
    torch.jit._serialization.save(torch.jit._script.script(torch.nn.Tanh()), file := io.BytesIO())
    return file.getvalue()


def _load_torchscript(file: io.BytesIO) -> None:
    expect_close(torch.jit._serialization.load(file)(X), X.tanh())


def _on_reading_stacks(action: Callable[[], object]) -> None:
    """From now on, call `action` on any thread that is about to read the stacks of the others."""

    def audit(event: str, arguments: object) -> None:
        if event == "sys._current_frames":
            action()

    sys.addaudithook(audit)


@scenario()
def jit_trace_waits_for_a_helper_that_scripts() -> None:
    def script_on_a_helper() -> None:
        scripted.append(Task(torch.jit._script.script, torch.nn.Sigmoid()).result())

    scripted: list[Any] = []
    with _nobody_gives_up():
        _trace_to_torchscript(script_on_a_helper)
    expect_close(scripted[0](X), X.sigmoid())


@scenario()
def torchscript_files_are_read_at_once() -> None:
    class RemoteFile(io.BytesIO):
        def read(self, size: int | None = -1) -> bytes:
            everyone_reads.wait()
            return super().read(size)

    saved, everyone_reads = _saved_torchscript(), threading.Barrier(3, timeout=WAIT_SECONDS)
    with _nobody_gives_up():
        in_parallel(lambda _: _load_torchscript(RemoteFile(saved)), everyone_reads.parties)


@scenario()
def one_waiter_at_most_watches_the_holder() -> None:
    def note_the_watcher() -> None:
        watchers.add(threading.get_ident())
        if len(watchers) > 1:
            several_watch.set()

    saved, watchers, several_watch = _saved_torchscript(), set[int](), threading.Event()
    _on_reading_stacks(note_the_watcher)
    with _nobody_gives_up():
        with beside(_trace_to_torchscript):
            loads = [Task(_load_torchscript, io.BytesIO(saved)) for _ in range(32)]
            expect(not several_watch.wait(CHANCE_SECONDS), "several waiters read every thread's stack")
        for load in loads:
            load.result()


@scenario()
def waiter_leaves_the_collector_off() -> None:
    def stop_in_mid_look() -> None:
        is_looking.set()
        is_off.wait(WAIT_SECONDS)

    saved, is_looking, is_off = _saved_torchscript(), threading.Event(), threading.Event()
    _on_reading_stacks(stop_in_mid_look)
    with beside(_trace_to_torchscript):
        load = Task(_load_torchscript, io.BytesIO(saved))
        is_looking.wait(CHANCE_SECONDS)
        gc.disable()
        is_off.set()
    load.result()
    expect(not gc.isenabled(), "the collector was switched back on")
