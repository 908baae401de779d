"""Compiled calls that meet what other threads do outside torch: change a dict, free a class, import, or end."""

from __future__ import annotations

import collections
import contextlib
import gc
import importlib
import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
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
    idle_thread,
    needs,
    scenario,
    wait,
)
from torchfix_fx.check.scenarios.activities import X
from torchfix_fx.check.symptoms import COUNTS, HANG

GROUP = "compiling"
MOVED_KEYS = "Unexpected type|in EQUALS_MATCH|StopIteration|IndexError|Guard failed on the same frame"


def _entries(function: Any) -> list[Any]:
    return list(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__))


def overtaken_lookup(forbid_compiles: Callable[[Any], object]) -> tuple[Any, Backend]:
    """Two calls need the second entry. One moves it to the front while the other is still testing the first."""

    def scale(x: Any, factor: int) -> Any:
        return x * factor

    def pause_if_asked(position: int, _: object) -> bool:
        pauses.pop((threading.get_ident(), position), bool)()
        return True

    def call_pausing_in(position: int, pause: Pause) -> None:
        pauses[threading.get_ident(), position] = pause
        expect_close(compiled(X, 2), X * 2)

    needs(hasattr(torch.compiler, "set_stance"), "stances")
    backend, pauses = Backend(), dict[tuple[int, int], Pause]()
    compiled = torch.compile(scale, backend=backend, dynamic=False)
    for factor in (2, 3):
        compiled(X, factor)
    for position, entry in enumerate(_entries(scale)):
        guard = partial(pause_if_asked, position)
        try:
            entry.guard_manager.root.add_lambda_guard(guard, ["a place to pause"])
        except TypeError:  # Later releases also want the user's stack.
            entry.guard_manager.root.add_lambda_guard(guard, ["a place to pause"], None)
    forbid_compiles(compiled)
    with beside(partial(call_pausing_in, 1)) as overtake, beside(partial(call_pausing_in, 0)):
        overtake()
    backend.expect(compiles=2, runs=4)
    return compiled, backend


@scenario("warm-stances", limit=torch.__version__ < "2.7", symptom="Detected recompile")
def warm_call_under_fail_on_recompile() -> None:
    compiled, _ = overtaken_lookup(lambda _: torch.compiler.set_stance("fail_on_recompile"))
    with expect_error(RuntimeError, "Detected recompile"):
        compiled(X, 4)


@scenario("warm-stances", limit=torch.__version__ < "2.7", symptom=COUNTS)
def warm_call_under_eager_on_recompile() -> None:
    compiled, backend = overtaken_lookup(lambda _: torch.compiler.set_stance("eager_on_recompile"))
    expect_close(compiled(X, 4), X * 4)
    backend.expect(compiles=2, runs=4)
    torch.compiler.set_stance("default")
    for factor in (2, 3, 4):
        expect_close(compiled(X, factor), X * factor)
    backend.expect(compiles=3, runs=7)


def use_up_the_recompile_limit(compiled: Any) -> None:
    with torch._dynamo.config.patch(cache_size_limit=2):
        compiled(X, 4)


@scenario(limit=True, symptom=COUNTS)
def warm_call_past_the_recompile_limit() -> None:
    overtaken_lookup(use_up_the_recompile_limit)


@scenario("dying-entries", symptom="KeyError")
def guarded_class_freed_during_a_recompile() -> None:
    def scale(x: Any, kind: Any) -> Any:
        return x * kind.factor

    def free_class(pause: Pause) -> None:
        # An invalidation drops the entry's code before its guards, and that runs this callback.
        reference = weakref.ref(_entries(scale)[0].code, lambda _: pause())
        kinds.clear()
        gc.collect()
        del reference

    needs(torch.__version__ >= "2.6", "entries that outlive what they guard")
    needs(not sysconfig.get_config_var("Py_GIL_DISABLED"), "Python that frees code as soon as it is dropped")
    backend, kinds = Backend(), [type("Kind", (), {"factor": 2})]
    compiled = torch.compile(scale, backend=backend)
    compiled(X, kinds[0])
    gc.collect()
    with beside(free_class):
        expect_close(compiled(X, type("Kind", (), {"factor": 3})), X * 3)
    backend.expect(compiles=2, runs=2)


def _look_up(x: Any, table: Any) -> Any:
    return x * table["gain"]


@contextlib.contextmanager
def _changing_at(function_name: str, change: Callable[[int], object], times: int) -> Iterator[None]:
    """Have another thread make a change each time that this one enters such a function."""
    count = 0

    def watch(frame: types.FrameType, event: str, _: object) -> None:
        nonlocal count
        if event == "call" and frame.f_code.co_name == function_name and count < times:
            count += 1
            Task(change, count).result()

    try:
        sys.setprofile(watch)
        yield
    finally:
        sys.setprofile(None)
    expect(count, f"the compile never called {function_name}")


@scenario("dict-snapshots", symptom="during iteration")
def dict_grows_all_through_a_compile() -> None:
    tables: list[dict[Any, Any]] = [{}, collections.OrderedDict(), collections.defaultdict(int)]
    for table in tables:
        table.update(gain=2, offset=1)
        backend = Backend()
        with _changing_at("is_literal", table.setdefault, 200):
            expect_close(torch.compile(_look_up, backend=backend, fullgraph=True)(X, table), X * 2)
        backend.expect(compiles=1, runs=1)


@scenario("dict-snapshots", symptom="during iteration")
def object_gains_attributes_all_through_a_compile() -> None:
    class Settings:
        pass

    needs(torch.__version__ >= "2.12", "separate handling of __dict__")
    settings, backend = Settings(), Backend()
    vars(settings).update(gain=2, offset=1)
    compiled = torch.compile(lambda x: _look_up(x, settings.__dict__), backend=backend, fullgraph=True)
    with _changing_at("build", lambda count: setattr(settings, f"extra{count}", 0), 30):
        expect_close(compiled(X), X * 2)
    backend.expect(compiles=1, runs=1)


def _compile_while_keys_move(times: int, **options: Any) -> Backend:
    """With a key that is no literal, Dynamo guards on the position of each key that is used."""
    table: dict[object, int] = {**dict.fromkeys(range(9), 0), _look_up: 0, "gain": 2}
    backend = Backend(on_compile=lambda: len(backend.compiles) > times or Task(drop_a_key).result())

    def drop_a_key() -> None:
        del table[next(iter(table))]

    idle_thread()
    expect_close(torch.compile(_look_up, backend=backend, **options)(X, table), X * 2)
    return backend


@scenario("changed-containers", symptom=MOVED_KEYS)
def container_changes_before_guards_are_built() -> None:
    _compile_while_keys_move(times=1).expect(compiles=2, runs=1)


@scenario("changed-containers", symptom=MOVED_KEYS)
def container_changes_during_every_compile() -> None:
    with expect_error(Exception):
        _compile_while_keys_move(times=9, fullgraph=True)
    _compile_while_keys_move(times=9).expect(compiles=3, runs=0)


def _call_beside_the_import(function: Callable[[Any], Any], backend: Backend) -> Backend:
    """The call needs `slow_plugin`, which then makes a compiled call of its own. Returns that one's backend."""

    def top_level() -> None:
        importing.set()
        wait(call_is_waiting)
        expect_close(torch.compile(lambda x: x.cos(), backend=plugins_backend)(X), X.cos())

    plugins_backend, importing, call_is_waiting = Backend(), threading.Event(), threading.Event()
    sys.modules["plugin_host"] = types.SimpleNamespace(top_level=top_level)  # type: ignore[assignment]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "slow_plugin.py").write_text("import plugin_host\nplugin_host.top_level()\nGAIN = 2\n")
        sys.path.insert(0, folder)
        importer = Task(importlib.import_module, "slow_plugin")
        wait(importing)
    call = Task(torch.compile(function, backend=backend), X)
    call.wait_until_inside("_lock_unlock_module", "_find_and_load")
    call_is_waiting.set()
    importer.result(15)
    expect_close(call.result(), X * 2)
    backend.expect(compiles=1, runs=1)
    return plugins_backend


@scenario("imports-in-compiles", symptom=HANG)
def traced_import_of_a_module_that_warms_up() -> None:
    def scale(x: Any) -> Any:
        from slow_plugin import GAIN  # type: ignore[import-not-found]

        return x * GAIN

    _call_beside_the_import(scale, Backend()).expect(compiles=1, runs=1)


@scenario("imports-in-compiles", symptom=HANG)
def backend_imports_a_module_that_warms_up() -> None:
    _call_beside_the_import(
        lambda x: x * 2, Backend(on_compile=lambda: importlib.import_module("slow_plugin"))
    )


def _outlive_the_main_thread(work: str) -> None:
    command = [sys.executable, "-m", "torchfix_fx.check.late_worker", work]
    variables = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=90, check=False)
    expect(done.stdout.strip() == "ok" and not done.returncode, done.stdout or done.stderr[-200:])


@scenario("late-imports", symptom="register atexit after shutdown")
def inductor_imported_after_the_main_thread_returns() -> None:
    _outlive_the_main_thread("import")


@scenario("late-pools", symptom="new futures after interpreter shutdown")
def kernel_built_after_the_main_thread_returns() -> None:
    _outlive_the_main_thread("build")
