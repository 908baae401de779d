"""Threads that import torch's packages, or a library's, for the first time, from different ends."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

from torchfix_fx.check.harness import Pause, Task, beside, expect, needs, scenario, warm_call

GROUP = "compiling"


def _pause_as_package_runs(pause: Pause, package: str = "torch._dynamo") -> None:
    def hold(event: str, args: Any) -> None:
        if event == "exec" and getattr(args[0], "co_filename", "").endswith(entry):
            pause()

    entry = os.path.join(*package.split("."), "__init__.py")
    sys.addaudithook(hold)
    import_module(package)


def _pause_before_dynamo_runs(pause: Pause) -> None:
    """The package's lock is taken by then, but it is not yet in sys.modules."""

    def hold(frame: Any, event: str, argument: Any) -> None:
        if frame.f_code.co_name == "module_from_spec" and frame.f_locals["spec"].name == "torch._dynamo":
            sys.setprofile(None)
            pause()

    sys.setprofile(hold)
    import_module("torch._dynamo")


def _import_beside(first_importer: Callable[[Pause], None], module: str) -> None:
    with beside(first_importer):
        other = Task(import_module, module)
        other.wait_until_inside("acquire")
    other.result()
    warm_call()


@scenario("import-order", fresh=True, symptom="_DeadlockError|partially initialized")
def first_imports_in_opposite_orders() -> None:
    _import_beside(_pause_as_package_runs, "torch._inductor.compile_fx")


@scenario("import-order", fresh=True, symptom="_DeadlockError|partially initialized")
def submodule_imported_while_dynamo_runs() -> None:
    _import_beside(_pause_as_package_runs, "torch._dynamo.backends.registry")


@scenario("import-order", fresh=True, symptom="_DeadlockError|partially initialized")
def submodule_imported_before_dynamo_runs() -> None:
    _import_beside(_pause_before_dynamo_runs, "torch._dynamo.backends.registry")


@scenario(fresh=True)
def alias_imported_while_its_package_runs() -> None:
    loading = sys.modules["importlib._bootstrap"]._find_and_load_unlocked
    needs("_initializing" in loading.__code__.co_consts, "importlib that waits for a half-run parent")
    needs(torch.distributed.is_available(), "torch.distributed")
    package = "torch.distributed._tensor"  # Its `_utils` has no file: the package enters it in sys.modules.
    _import_beside(lambda pause: _pause_as_package_runs(pause, package), f"{package}._utils")


def _pause_at_first_submodule(library: str, pause: Pause) -> None:
    def hold(event: str, args: Any) -> None:
        file = getattr(args[0], "co_filename", "") if event == "exec" else ""
        if not paused and file.startswith(inside) and file != spec.origin:
            paused.append(True)
            pause()

    spec: Any = importlib.util.find_spec(library)
    inside, paused = os.path.join(os.path.dirname(spec.origin), ""), list[bool]()
    sys.addaudithook(hold)
    import_module(library)


def _beside_first_import(library: str, work: Callable[[], Any]) -> Any:
    needs(library not in sys.modules and importlib.util.find_spec(library), f"{library} to import")
    with beside(partial(_pause_at_first_submodule, library)):
        other = Task(work)
        other.wait_until_inside("acquire")
    return other.result()


def _name_imported_beside_first_import(library: str, name: str) -> None:
    """`__import__` is what an import statement calls."""
    found = _beside_first_import(library, partial(__import__, library))
    expect(hasattr(found, name), "the module that an import gave lacks its names")
    expect(getattr(found, name) is getattr(sys.modules[library], name), "it has another object")


@scenario("transformers-imports", fresh=True, symptom="lacks its names")
def transformers_imported_twice_at_once() -> None:
    _name_imported_beside_first_import("transformers", "BatchEncoding")


@scenario("diffusers-imports", fresh=True, symptom="lacks its names")
def diffusers_imported_twice_at_once() -> None:
    _name_imported_beside_first_import("diffusers", "ConfigMixin")


@scenario("library-import-order", fresh=True, symptom="_DeadlockError|partially initialized|KeyError")
def accelerate_imported_from_two_ends() -> None:
    _beside_first_import("accelerate", partial(import_module, "accelerate.big_modeling"))
    expect(import_module("accelerate").init_empty_weights, "the package is incomplete")
