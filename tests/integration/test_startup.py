"""Activation: by the start-up hook, and by `import torchfix_fx` in any order."""

import pytest

IS_ACTIVE = """
import sys
states = {each["name"]: each["state"] for each in sys.modules["torchfix_fx"].status()["patches"]}
assert states["fx-hooks"] == "applied" and "stood-down" not in states.values(), states
"""


def test_python_without_torch_loads_only_the_hook(python):
    code = """
        import sys
        ours = sorted(name for name in sys.modules if name.partition(".")[0] in ("torchfix_fx", "torch", "wrapt"))
        assert ours == ["torchfix_fx", *(f"torchfix_fx.{name}" for name in ("environment", "hook", "native"))], ours
        for name in ours:
            del sys.modules[name]
        before = set(sys.modules)
        import torchfix_fx.hook
        assert set(sys.modules) - before == set(ours)
    """
    python(code)


def test_off_switch_installs_no_finder(python):
    code = """
        import sys, torch, torchfix_fx
        assert not [finder for finder in sys.meta_path if "torchfix_fx.hook" in repr(finder)]
        assert "torchfix_fx.engine" not in sys.modules
        assert {each["state"] for each in torchfix_fx.apply()["patches"]} == {"disabled"}
    """
    python(code, TORCHFIX_FX_DISABLE="Yes")


def test_import_torch_activates_quietly_without_dynamo(python):
    code = """
import sys, torch
assert "torch._dynamo" not in sys.modules and "torchfix_fx.engine" in sys.modules
assert type(torch.__loader__).__name__ == type(torch.__spec__.loader).__name__ == "SourceFileLoader"
"""
    assert python(code + IS_ACTIVE, "-W", "error").stderr == ""


def test_lazily_loaded_torch(python):
    code = """
import importlib.util, sys
spec = importlib.util.find_spec("torch")
spec.loader = importlib.util.LazyLoader(spec.loader)
torch = sys.modules["torch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(torch)
torch.ones(1)
"""
    if python(code, status=None, TORCHFIX_FX_DISABLE="1").returncode:
        pytest.skip("this Python can't load stock torch lazily")
    python(code + 'assert "torchfix_fx.engine" in sys.modules\n' + IS_ACTIVE)


def test_an_exec_module_that_another_hook_assigns_is_run(python):
    """vLLM patches Inductor in this way."""
    code = """
import importlib.util, sys
ran = []
class AfterImport:
    def find_spec(self, name, path, target=None):
        if name == "torch":
            sys.meta_path.remove(self)
            spec = importlib.util.find_spec(name)
            stock = spec.loader.exec_module
            spec.loader.exec_module = lambda module: ran.append(stock(module))
            return spec
sys.meta_path.insert(0, AfterImport())
import torch
assert len(ran) == 1 and "torchfix_fx.engine" in sys.modules
"""
    python(code + IS_ACTIVE)


def test_a_mocked_torch_is_left_alone(python):
    """Sphinx mocks imports in this way."""
    code = """
import importlib.machinery, sys
class Mocking:
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name == "torch" else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        pass
sys.meta_path.insert(0, Mocking())
import torch
del sys.meta_path[0], sys.modules["torch"]
import torch
"""
    assert python(code + IS_ACTIVE).stderr == ""


def test_import_after_functions_were_compiled(python):
    code = """
import os, torch
from torch.fx._symbolic_trace import is_fx_tracing
compiled = torch.compile(lambda x: (x + 1, torch.compiler.is_dynamo_compiling()), backend="eager", dynamic=False)
compiled(torch.ones(2))
del os.environ["TORCHFIX_FX_DISABLE"], os.sys.modules["torchfix_fx"]
import torchfix_fx
from torchfix_fx.check.harness import beside
from torchfix_fx.check.scenarios.activities import symbolic_trace
with beside(symbolic_trace):
    assert not is_fx_tracing()
    assert compiled(torch.ones(2))[1] and compiled(torch.ones(3))[1]
"""
    python(code + IS_ACTIVE, TORCHFIX_FX_DISABLE="1")


def test_activation_during_a_trace_waits_for_apply(python):
    code = """
import os, torch
del os.environ["TORCHFIX_FX_DISABLE"], os.sys.modules["torchfix_fx"]
torch.fx.symbolic_trace(lambda x: (__import__("torchfix_fx"), x)[1])
import torchfix_fx
assert {each["state"] for each in torchfix_fx.status()["patches"]} == {"waiting"}
torchfix_fx.apply()
"""
    assert "torchfix_fx.apply()" in python(code + IS_ACTIVE, TORCHFIX_FX_DISABLE="1").stderr


def test_activation_never_raises(python):
    code = """
        import sys
        sys.modules["torchfix_fx.engine"] = None
        import torch
        assert torch.ones(1).item() == 1
    """
    assert python(code).stderr.count("could not start") == 1


@pytest.mark.parametrize("module", ["patches", "patches.autograd.autograd_thread"])
def test_patches_imported_before_torch(python, module):
    assert "could not start" not in python(f"import torchfix_fx.{module}" + IS_ACTIVE).stderr


def test_only_the_wanted_patches_are_loaded(python):
    code = """
        import sys, torch
        print(*(name.split(".")[2] for name in sys.modules if name.startswith("torchfix_fx.patches.")))
    """
    assert "libraries.transformers" not in python(code.replace('.split(".")[2]', "")).stdout
    assert set(python(code, TORCHFIX_FX_ONLY="import-order").stdout.split()) == {
        "catalogue",
        "fingerprints",
        "process",
    }


def test_a_helper_that_fails_to_import_stops_only_its_patch(python):
    done = python("""
        import sys
        sys.modules["torchfix_fx.patches.fx.traces"] = None
        import torch, torchfix_fx
        print(*(each["name"] for each in torchfix_fx.status()["patches"] if each["state"] == "stood-down"))
    """)
    assert done.stdout.split() == ["fx-hooks"]


def test_fork_under_gevent(python):
    pytest.importorskip("gevent")
    done = python("""
        from gevent import monkey
        monkey.patch_all()
        import os, torch
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        compiled(torch.ones(1))
        if (child := os.fork()) == 0:
            os._exit(int(compiled(torch.ones(2)).sum() != 4))
        assert os.waitpid(child, 0)[1] == 0
    """)
    assert "torchfix_fx" not in done.stderr


def test_exit_while_a_daemon_thread_holds_the_mutex(python):
    done = python("""
        import gc, threading, torch
        from torchfix_fx.native import mutex

        def hold():
            with mutex:
                holding.set()
                threading.Event().wait(600)

        class Finalizer:
            def __del__(self, mutex=mutex, print=print):
                print(mutex.acquire(timeout=20))

        holding, cycle = threading.Event(), Finalizer()
        threading.Thread(target=hold, daemon=True).start()
        assert holding.wait(60)
        cycle.itself = cycle
        gc.set_threshold(10**9)  # So that the next collection is the one at exit.
        del cycle
    """)
    assert done.stdout == "True\n"


def test_a_greenlet_that_ends_leaves_its_threads_state_alone(python):
    pytest.importorskip("gevent")
    python("""
        from gevent import monkey
        monkey.patch_all()
        import contextlib, threading, torch
        from torchfix_fx.isolation import blocks
        entered = []
        blocks.also_handed_over.append(lambda: lambda: entered.append(True) or contextlib.nullcontext())
        (greenlet := threading.Thread()).start()
        greenlet.join(60)
        assert not greenlet.is_alive() and not entered
    """)


def test_status_says_so_if_it_was_off_when_python_started(python):
    program = """
    import os
    os.environ["TORCHFIX_FX_DISABLE"] = "0"
    import torchfix_fx, torch
    assert not torchfix_fx.status()["enabled"] and torchfix_fx.apply()["enabled"]
    """
    python(program, TORCHFIX_FX_DISABLE="1")
