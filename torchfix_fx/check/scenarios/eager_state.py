"""State of torch's that threads share outside the compiler: decorators, sparse checks, profiles and extensions."""

from __future__ import annotations

import ctypes
import io
import marshal
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from types import FrameType, FunctionType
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
    in_parallel,
    library,
    needs,
    scenario,
    wait,
)
from torchfix_fx.check.scenarios.activities import X, pausing_at
from torchfix_fx.check.symptoms import CRASH
from torchfix_fx.isolation import gil

GROUP = "eager"


def _call(pause: Pause) -> None:
    pause()


def cross_two_precisions(exact_part: Any) -> None:
    def request(pause: Pause, dtype: Any = torch.float32) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            exact_part(pause)
            found = (X[None] @ X[:, None]).dtype
        expect(found == dtype, f"a {dtype} request went on in {found}")

    with beside(request) as finish:
        request(finish, torch.bfloat16)
    with beside(lambda pause: request(pause, torch.bfloat16)):
        request(bool)


@scenario("shared-autocast", symptom="went on in")
def autocast_decorator_restores_each_threads_precision() -> None:
    cross_two_precisions(torch.autocast("cpu", enabled=False)(_call))


@scenario("shared-autocast")
def copy_of_an_autocast_function_compiles() -> None:
    """cloudpickle makes such a copy when it sends a script's model to a worker."""
    function, backend = torch.autocast("cpu", torch.bfloat16)(lambda x: x[None] @ x[:, None]), Backend()
    code = marshal.loads(marshal.dumps(function.__code__))
    copy = FunctionType(code, function.__globals__, closure=function.__closure__)
    for each in (copy, torch.compile(copy, backend=backend, fullgraph=True)):
        expect(each(X).dtype == torch.bfloat16, "it didn't run in bfloat16")
    backend.expect(compiles=1, runs=1)


@scenario(limit=True, symptom="went on in")
def one_autocast_object_on_two_threads() -> None:
    def exact_part(pause: Pause) -> None:
        with shared:
            pause()

    shared = torch.autocast("cpu", enabled=False)
    cross_two_precisions(exact_part)


def _cross_a_decorator(decorator: Any, outer_block: Any, read: Any) -> None:
    def request(pause: Pause) -> None:
        before = read()
        decorated(pause)
        expect(read() == before, f"the setting went from {before} to {read()}")

    decorated = decorator(_call)
    with beside(request) as finish, outer_block:
        request(finish)


@scenario("shared-decorators", symptom="the setting went from")
def dynamos_decorators_restore_each_threads_setting() -> None:
    dynamo = library("torch._dynamo")
    needs(hasattr(dynamo, "error_on_graph_break"), "error_on_graph_break")
    forbid = dynamo.error_on_graph_break
    _cross_a_decorator(forbid(True), forbid(True), dynamo.utils._get_error_on_graph_break)
    if hasattr(dynamo.utils, "_get_cudagraph_override"):
        override = dynamo.override_cudagraphs
        _cross_a_decorator(override(fwd=False), override(fwd=True), dynamo.utils._get_cudagraph_override)


@scenario("profiler-labels", symptom="lost its label")
def label_lasts_through_another_threads_call() -> None:
    @torch.profiler.record_function("label")
    def labelled(pause: Pause) -> None:
        pause()
        X.sin()

    with torch.autograd.profiler.profile() as profile:
        labelled(lambda: Task(labelled, bool).result())
    parents = [each.cpu_parent for each in profile.function_events if each.name == "aten::sin"]
    expect([parent and parent.name for parent in parents] == ["label"], "the operator lost its label")


def take_a_profile(pause: Pause) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pause()
        X.sin()
    expect("aten::sin" in {event.name for event in profile.events()}, "the profile is empty")


@scenario("one-profile", symptom=f"{CRASH}|the wrong error|was raised")
def second_profile_is_refused() -> None:
    with beside(take_a_profile), expect_error(RuntimeError, "another thread has a profile open"):
        take_a_profile(bool)
    take_a_profile(bool)


@scenario(limit=True, symptom=f"{CRASH}|Can't disable Kineto")
def overlapping_profiles() -> None:
    with beside(take_a_profile) as finish:
        take_a_profile(finish)


def _bad_sparse_tensor(**options: bool) -> Any:
    return torch.sparse_coo_tensor([[9]], [1.0], (4,), **options)


def _check_sparse_tensors(pause: Pause) -> None:
    with torch.sparse.check_sparse_tensor_invariants():
        pause()
        with expect_error(RuntimeError, "size is inconsistent with indices"):
            _bad_sparse_tensor()


@scenario("sparse-checks", symptom="no <class 'RuntimeError'>")
def sparse_checks_outlast_an_earlier_block() -> None:
    with beside(_check_sparse_tensors) as finish:
        _check_sparse_tensors(finish)
    expect(not torch.sparse.check_sparse_tensor_invariants.is_enabled(), "the checks stay on")


@scenario(limit=True, symptom="no <class 'RuntimeError'>")
def sparse_checks_turned_off_by_another_thread() -> None:
    with beside(_check_sparse_tensors) as finish, torch.sparse.check_sparse_tensor_invariants(False):
        finish()


@scenario("sparse-loads", symptom="size is inconsistent with indices")
def each_load_validates_its_own_sparse_tensors() -> None:
    def load(tensor: Any) -> Any:
        torch.save(tensor, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    def load_bad_file(pause: Pause) -> None:
        with (
            pausing_at(pause, lambda frame: frame.f_code.co_name == "_validate_loaded_sparse_tensors"),
            expect_error(RuntimeError, "size is inconsistent with indices"),
        ):
            load(_bad_sparse_tensor(check_invariants=False))

    torch.sparse.check_sparse_tensor_invariants.enable()
    with beside(load_bad_file):
        expect_close(load(X.to_sparse()).to_dense(), X)


@scenario("first-vmap", fresh=True, symptom="already a kernel registered")
def first_vmap_calls_at_once() -> None:
    def stop_before_making_the_lock() -> None:
        def watch(frame: FrameType, event: str, _: object) -> Any:
            if "threading" not in frame.f_locals:  # torch imports it once it has found no lock.
                return watch
            sys.settrace(None)
            found_no_lock.set()
            wait(go_on)
            return None

        sys.settrace(lambda frame, *_: watch if frame.f_code.co_name == "lazy_load_decompositions" else None)
        expect_close(torch.vmap(torch.sin)(X), X.sin())

    def let_the_other_go_on() -> None:
        go_on.set()
        # It ends at once if it has a lock of its own, and otherwise waits for this thread.
        other.thread.join(2)

    needs("torch._functorch.predispatch" in sys.modules, "lock that is made at first use")
    found_no_lock, go_on = threading.Event(), threading.Event()
    other = Task(stop_before_making_the_lock)
    wait(found_no_lock)
    with pausing_at(let_the_other_go_on, lambda frame: frame.f_code.co_name == "impl"):
        expect_close(torch.vmap(torch.cos)(X), X.cos())
    other.result()


@scenario("hook-numbers", symptom="hooks were lost")
def hooks_registered_at_once_without_the_gil() -> None:
    needs(not gil.is_on(), "free threading")
    layer = torch.nn.Identity()
    in_parallel(lambda _: [layer.register_forward_hook(print) for _ in range(20_000)], 4)
    lost = 4 * 20_000 - len(layer._forward_hooks)
    expect(not lost, f"{lost} hooks were lost")


@scenario("extension-builds", symptom="cannot open shared object file|Could not load")
def extension_is_built_before_another_thread_loads_it() -> None:
    def load(pause: Pause) -> None:
        with pausing_at(pause, lambda frame: frame.f_code.co_name == "bump_version_if_changed", "return"):
            extensions.load("seven", [str(source)], build_directory=folder, is_python_module=False)
        expect(ctypes.CDLL(str(source.with_suffix(".so"))).seven() == 7, "the library gave another number")

    needs(shutil.which("ninja") and shutil.which("c++"), "ninja and C++ compiler")
    library("setuptools")
    extensions = library("torch.utils.cpp_extension")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "seven.cpp")
        source.write_text('extern "C" int seven() { return 7; }\n')
        with beside(load):
            load(bool)
