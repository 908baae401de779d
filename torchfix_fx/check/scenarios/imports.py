"""Threads that import torch's packages for the first time, from different ends."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from torchfix_fx.check.harness import Pause, Task, beside, needs, scenario, warm_call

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
