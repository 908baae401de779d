"""The findings and the workarounds for the limits of autocast, sparse checks and profiles."""

import threading

import pytest
import torch

from torchfix_fx.check.harness import in_parallel
from torchfix_fx.check.scenarios import eager_state


def test_only_what_remains_is_reported(python):
    result = python("""
        import contextlib, torch, torchfix_fx
        from torchfix_fx.check.scenarios import SCENARIOS

        torchfix_fx.watch()
        for names in (
            ["autocast-decorator-restores-each-threads-precision", "sparse-checks-outlast-an-earlier-block"],
            ["one-autocast-object-on-two-threads", "sparse-checks-turned-off-by-another-thread"],
        ):
            for name in names:
                with contextlib.suppress(AssertionError):
                    SCENARIOS[name].run()
            print(sorted({each["kind"] for each in torchfix_fx.report()["findings"]}))
    """)
    assert result.stdout.splitlines() == ["[]", "['shared-autocast-object', 'sparse-checks-off']"]


def test_a_new_autocast_for_each_block():
    def exact_part(pause):
        with torch.autocast("cpu", enabled=False):
            pause()

    eager_state.cross_two_precisions(exact_part)


def test_sparse_check_named_in_the_call():
    with (
        torch.sparse.check_sparse_tensor_invariants(False),
        pytest.raises(RuntimeError, match="inconsistent"),
    ):
        torch.sparse_coo_tensor([[9]], [1.0], (4,), check_invariants=True)


def test_one_lock_around_profiles():
    def request(_):
        with lock:
            eager_state.take_a_profile(bool)

    lock = threading.Lock()
    in_parallel(request, 3)


def test_subclasses_of_torchs_decorators_keep_their_own_state(python):
    python("""
    import threading, torch

    class Stacked(torch.autocast):
        saved = []
        def __enter__(self):
            self.saved.append(torch.is_autocast_enabled("cpu"))
            torch.set_autocast_enabled("cpu", True)
        def __exit__(self, *error):
            torch.set_autocast_enabled("cpu", self.saved.pop())

    class Counted(torch.autograd.profiler.record_function):
        calls = 0
        def __enter__(self):
            self.calls += 1
            return super().__enter__()

    precision, label = Stacked("cpu"), Counted("step")
    precision(precision(lambda: None))()
    worker = threading.Thread(target=label(lambda: None))
    worker.start(), worker.join(60)
    assert not torch.is_autocast_enabled("cpu") and label.calls == 1
    """)


def test_a_later_block_without_sparse_checks_does_not_keep_them_off(python):
    python("""
    import torch
    from torchfix_fx.check.harness import Task

    checks = torch.sparse.check_sparse_tensor_invariants
    checks.enable()
    with checks(True):
        Task(checks(False).__enter__).result()
    assert checks.is_enabled()
    """)
