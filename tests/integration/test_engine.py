"""status(), apply() and revert(), and torch releases that the package has not seen."""

import textwrap

import pytest

# Imports every module that a patch waits for, with the package switched off, and can photograph them.
STOCK = """
import gc, importlib, importlib.util, os, sys, types, torch, torchfix_fx
from torchfix_fx.editing.declaration import covers
from torchfix_fx.engine import lifecycle
from torchfix_fx.patches.catalogue import PATCHES
version = str(torch.__version__)
patches = [each for each in PATCHES if covers(each, version) and each.subject != "libraries"]
patches = [each for each in patches if "onnx" not in each.name and (not each.python or each.python())]
patches = [each for each in patches if each.name != "background-compile"]  # It would change what compiles do.
modules = [importlib.import_module(each.after) for each in patches]
def targets_of(patch):
    return [each for each in lifecycle.load(patch).TARGETS if covers(each, version)]
modules += [importlib.import_module(target.module) for each in patches for target in targets_of(each)]
torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
torchfix_fx.hook.watch(["torch._dynamo"])  # What the hook changes stays.
os.environ.update(TORCHFIX_FX_DISABLE="0", TORCHFIX_FX_ENABLE=",".join(each.name for each in patches))

def photograph():
    seen = {}
    def note(path, value):
        seen[path] = value
        while type(value) is types.FunctionType:
            seen[path := path + " code"] = value.__code__
            value = getattr(value, "__wrapped__", None)
    for module in {*modules, sys.modules["random"]}:
        seen[module.__name__] = type(module)
        for name, value in list(vars(module).items()):
            note(f"{module.__name__}.{name}", value)
            if issubclass(type(value), type):
                for member, inner in list(vars(value).items()):
                    note(f"{module.__name__}.{name}.{member}", inner)
    return seen

def changes(before):
    gc.collect()
    now = photograph()
    return sorted(path for path in {*before, *now} if before.get(path, 0) is not now.get(path, 1))

def states():
    return {each["name"]: each for each in torchfix_fx.status()["patches"]}
"""


@pytest.fixture
def on_stock(python):
    return lambda code: python(STOCK + textwrap.dedent(code), TORCHFIX_FX_DISABLE="1")


def test_apply_and_revert_are_idempotent_and_exact(on_stock):
    on_stock("""
        from torchfix_fx.check.harness import in_parallel
        before = photograph()
        in_parallel(lambda _: torchfix_fx.apply(strict=True), 4)
        assert all(states()[each.name]["state"] == "applied" for each in patches), states()
        assert len(changes(before)) > 50
        patched = photograph()
        torchfix_fx.apply()
        assert not changes(patched)
        del patched
        in_parallel(lambda _: torchfix_fx.revert(), 4)
        assert not changes(before), changes(before)
        assert states()["fx-hooks"]["state"] == "reverted"
        torchfix_fx.apply(strict=True)
        assert states()["fx-hooks"]["state"] == "applied"
    """)


def test_no_function_still_uses_a_global_that_became_per_thread(on_stock):
    on_stock("""
        import dis
        from torchfix_fx.editing.functions import code_tree
        from torchfix_fx.editing.rewrite import stock_code
        torchfix_fx.apply(strict=True)
        def properties(module):
            return {name for name in dir(type(module)) if type(getattr(type(module), name)) is property}

        changed = [each for each in list(sys.modules.values()) if type(type(each)).__name__ == "PassesForModule"]
        moved = {id(vars(module)): properties(module) for module in changed}
        assert len(moved) > 5
        gc.collect()
        for function in gc.get_objects():
            if type(function) is types.FunctionType and id(function.__globals__) in moved:
                steps = [step for code in code_tree(function.__code__) for step in dis.get_instructions(code)]
                used = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
                is_recompiled = stock_code(function.__code__) is not function.__code__
                loads = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
                # A recompiled one still stores to it, for those who read the module's dict.
                assert not (loads if is_recompiled else used) & moved[id(function.__globals__)], function
    """)


def test_each_patch_stands_down_whole_on_an_unknown_shape(on_stock):
    on_stock("""
        import functools, logging.handlers
        from torchfix_fx import PatchError, log
        from torchfix_fx.editing.functions import layers
        from torchfix_fx.editing.probe import resolve
        from torchfix_fx.engine.selection import known_patches, with_needs

        warnings = logging.handlers.BufferingHandler(1000)
        logging.getLogger("torchfix_fx").addHandler(warnings)

        def rename(owner, name):
            delattr(owner, name)

        def wrap(owner, name):
            stock = getattr(owner, name)
            setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs)))

        def resign(owner, name):
            stock = layers(getattr(owner, name))[-1]
            setattr(owner, name, types.FunctionType((lambda surprise: None).__code__, stock.__globals__))

        # Python itself can't do without what the first relies on, nor the engine without the second's.
        for patch in (each for each in patches if each.name not in ("import-order", "fork-child")):
            targets = targets_of(patch)
            target = ([each for each in targets if each.parameters is not None] or targets)[-1]
            module, _, path = target.path.partition(":")
            parent, _, name = path.rpartition(".") if target.parameters is not None else ("", "", path.split(".")[0])
            owner = resolve(f"{module}:{parent}") if parent else sys.modules[module]
            os.environ.update(TORCHFIX_FX_ONLY=patch.name, TORCHFIX_FX_ENABLE="")
            others = [each for each in patches if each.name in with_needs([patch.name], known_patches()) - {patch.name}]
            if any(other.path == target.path for each in others for other in targets_of(each)):
                continue  # A patch that it needs stands down first, and is tried in its own turn.
            damages = [(rename, name), (wrap, "wrapped"), (resign, "surprise")]
            if target.path == "ast:parse":
                damages = [(wrap, "wrapped")]  # The engine needs it to work.
            for damage, why in damages[: 1 if target.parameters is None else 3]:
                stock = vars(owner)[name]
                damage(owner, name)
                log._seen.clear(), warnings.flush()
                try:
                    torchfix_fx.apply(strict=True)
                except PatchError as error:
                    assert patch.name in str(error)
                state = states()[patch.name]
                assert state["state"] == "stood-down" and why in state["reason"], (state, why)
                messages = [each.getMessage() for each in warnings.buffer]
                assert len(messages) == 1, messages
                message = messages[0]
                assert patch.name in message and str(torch.__version__) in message and "TORCHFIX_FX_DISABLE" in message
                torchfix_fx.revert()
                setattr(owner, name, stock)
    """)


def test_patch_that_fails_halfway_is_undone(on_stock):
    on_stock("""
        def fail(edits):
            code.apply(edits)
            made.append(len(edits.made))
            raise ValueError("halfway")

        def load(each):
            failing = types.SimpleNamespace(TARGETS=code.TARGETS, apply=fail)
            return failing if each.name == patch.name else stock_load(each)

        before, made, stock_load, lifecycle.load = photograph(), [], lifecycle.load, load
        for patch in patches:
            code = stock_load(patch)
            os.environ.update(TORCHFIX_FX_ONLY=patch.name, TORCHFIX_FX_ENABLE="")
            torchfix_fx.apply()
            assert "halfway" in states()[patch.name]["reason"], patch
            torchfix_fx.revert()
        assert sum(made) > 100 and not changes(before), changes(before)
    """)


def test_import_of_a_changed_torch_succeeds(python):
    done = python("""
        import sys
        def rename(event, args):
            if event == "import" and args[0] == "torchfix_fx.engine":
                del sys.modules["torch.fx._symbolic_trace"]._Patcher.visit_once
        sys.addaudithook(rename)
        import torch, torchfix_fx
        states = {each["name"]: each["state"] for each in torchfix_fx.status()["patches"]}
        assert (states["fx-hooks"], states["dispatch-state"]) == ("stood-down", "applied")
    """)
    assert done.stderr.count("torchfix-fx:") == 1


def test_disabling_a_patch_disables_its_dependants_and_revert_refuses_during_a_trace(python):
    code = """
        import pytest, torch, torchfix_fx
        from torchfix_fx.check.harness import beside
        from torchfix_fx.check.scenarios.activities import symbolic_trace
        states = {each["name"]: each for each in torchfix_fx.status()["patches"]}
        assert states["fx-hooks"]["state"] == "disabled" and "autograd-thread" in states["fx-hooks"]["reason"]
        assert states["import-order"]["state"] == "applied"
        with beside(symbolic_trace), pytest.raises(torchfix_fx.PatchError, match="under way"):
            torchfix_fx.revert()
        torchfix_fx.revert()
    """
    python(code, TORCHFIX_FX_DISABLE="Autograd_Thread")


def test_revert_leaves_a_wrapper_that_came_after_ours(python):
    python("""
        import torch, torchfix_fx
        ours = torch._ops.get_cached_ops
        theirs = torch._ops.get_cached_ops = lambda: ours()
        states = {each["name"]: each for each in torchfix_fx.revert()["patches"]}
        assert torch._ops.get_cached_ops is theirs and states["fx-hooks"]["state"] == "reverted"
        assert "another library" in states["dispatch-cache"]["reason"]
        torch._ops.get_cached_ops = ours
        assert "applied" not in {each["state"] for each in torchfix_fx.revert()["patches"]}
    """)


def test_turning_off_half_of_a_pair_turns_off_both(python):
    code = """
        import torch._dynamo, torchfix_fx
        states = {each["name"]: each["state"] for each in torchfix_fx.status()["patches"]}
        assert (states["fx-hooks"], states["dispatch-state"]) == ("disabled", "applied")
    """
    python(code, TORCHFIX_FX_DISABLE="dynamo-sees-originals")


def test_only_a_compiled_call_makes_a_thread_count(python):
    python("""
        import torch
        from torchfix_fx.check.harness import Task
        from torchfix_fx.isolation import compiling_threads
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        compiled(torch.ones(1))
        Task(lambda: torch.nn.Linear(1, 1)(torch.ones(1)).backward()).result()
        assert not compiling_threads.more_than_one
        Task(compiled, torch.ones(1)).result()
        assert compiling_threads.more_than_one
    """)
