"""Recompiling functions, on a module that stands for one of torch's."""

import ast
import dataclasses
import dis
import importlib
import itertools
import math
import sys
from types import CodeType

import pytest
import torch.export._trace
from hypothesis import given
from hypothesis import strategies as st

from torchfix_fx.check.harness import Task
from torchfix_fx.editing import Failed, Target, modules, rewrite
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.functions import code_tree, functions_in
from torchfix_fx.editing.hooks import Return
from torchfix_fx.editing.source import Source
from torchfix_fx.errors import StandDown
from torchfix_fx.isolation import lock_order
from torchfix_fx.isolation.locks import Lock
from torchfix_fx.isolation.overrides import confine_swaps
from torchfix_fx.isolation.thread_values import false, per_thread

FLAG = Target("lookalike:flag", idle=false)

SOURCE = """
import contextlib, math, sys
flag = False

def scaled(x):
    return math.floor(x) * 2

def floored(x):
    return math.floor(x)

def caller():
    return sys._getframe(1).f_code.co_name

def read():
    return flag

@contextlib.contextmanager
def raised():
    global flag
    before, flag = flag, True
    try:
        yield
    finally:
        flag = before

@contextlib.contextmanager
def swapped(value, put_back=None):
    before = Child.describe
    Child.describe = lambda self: value
    try:
        yield
    finally:
        Child.describe = put_back or before

def locked(x):
    with lock:
        return x + 1

lock = contextlib.nullcontext()

class Child(dict):
    def describe(self):
        return "stock"

    @classmethod
    def load(cls, x):
        global flag
        flag = math.floor(x)
        return flag * 2

    def get(self, key):
        return super().get(key, flag), "flag"
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "lookalike.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("lookalike")
    del sys.modules["lookalike"]
    modules._our_classes.pop("lookalike", None)


def test_every_reader_and_writer_follows(module):
    read, line, edits = module.read, module.read.__code__.co_firstlineno, Edits()
    per_thread(edits, [FLAG])
    with module.raised():
        assert (read(), module.flag, module.Child().get(1)) == (True, True, (True, "flag"))
        assert Task(lambda: (read(), module.flag)).result() == (False, False)
    assert Task(lambda: (setattr(module, "flag", 7), read())[1]).result() == 7
    assert (read(), read.__code__.co_firstlineno) == (False, line)
    with module.raised():  # A call that outlasts the undo.
        edits.undo()
    assert not [name for name in vars(module) if "torchfix" in name]


def test_edits_that_are_interrupted_anywhere_can_be_undone(module):
    callbacks = []

    def state():
        codes = [function.__code__ for function in functions_in(module)]
        return codes, dict(vars(module.Child)), callbacks.copy(), modules.is_forwarded("lookalike", "flag")

    def interrupt_at(step):
        edits, steps = Edits(), itertools.count(1)

        # A signal's handler runs as a function begins, or after a call into C.
        def interrupt(frame, event, _):
            caller = {"call": frame.f_back, "c_return": frame}.get(event)
            is_editing = caller and caller.f_globals["__name__"] in (Edits.__module__, modules.__name__)
            if is_editing and next(steps) == step:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            edits.replace(module.Child, "describe")(lambda self: "ours")
            edits.set(module.Child, "added", 1)
            edits.register(callbacks, print)
            per_thread(edits, [FLAG])
            return False
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
            edits.undo()

    stock, step = state(), 1
    while interrupt_at(step):
        assert state() == stock, step
        step += 1
    assert step > 50 and state() == stock


def test_a_function_that_cannot_be_recompiled_leaves_no_record(module):
    exec("def without_source(): pass", vars(module))
    edits = Edits()
    with pytest.raises(StandDown):
        edits.surround(module.without_source)(lambda: (yield))
    assert edits.made == []


def test_a_block_that_ends_on_another_thread_restores_the_first(module, on):
    per_thread(Edits(), [FLAG])
    block = module.raised()
    on(0, block.__enter__), on(1, setattr, module, "flag", 7), on(1, block.__exit__, None, None, None)
    assert (on(0, module.read), on(1, module.read)) == (False, 7)


def test_crossed_swaps_end_with_the_original(module, on):
    confine_swaps(Edits(), module.swapped, {"Child": module.Child})
    stock, opened = module.Child.describe, [module.swapped(thread) for thread in (0, 1)]
    for thread, block in enumerate(opened):
        on(thread, block.__enter__)
    assert [on(thread, lambda: module.Child().describe()) for thread in range(3)] == [0, 1, "stock"]
    for block in opened:
        on(2, block.__exit__, None, None, None)
    assert vars(module.Child)["describe"] is stock


def test_a_swap_that_puts_back_something_else_leaves_that(module, on):
    confine_swaps(Edits(), module.swapped, {"Child": module.Child})
    with module.swapped("outer"):
        with module.swapped("inner", put_back=lambda self: "other"):
            pass
        assert module.Child().describe() == "other"
    with module.swapped("alone", put_back=lambda self: "lasting"):
        pass
    assert on(0, lambda: module.Child().describe()) == "lasting"


def test_a_function_that_is_pickled_by_value_loads_as_the_stock_one(module, python, tmp_path):
    def hook():
        return Return((yield) + 100)

    cloudpickle, edits = pytest.importorskip("cloudpickle"), Edits()
    per_thread(edits, [FLAG])
    edits.redirect(module.Child.load, {"math.floor": math.ceil})
    edits.surround(module.Child.load)(hook)
    assert module.Child.load(1.5) == 104
    (tmp_path / "saved").write_bytes(saved := cloudpickle.dumps(module.Child.load))
    assert b"torchfix_fx." not in saved
    assert python("import pickle; print(pickle.load(open('saved', 'rb'))(1.5))").stdout == "2\n"


def test_an_exception_comes_out_untouched(module):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        def __floor__(self):
            raise self

    @Edits().surround(module.floored)
    def hook():
        with Lock(lock_order.CACHE_GETTER).hold():
            yield

    with pytest.raises(Frozen) as raised:
        module.floored(Frozen())
    assert [entry.name for entry in raised.traceback][1:] == ["floored", "__floor__"]
    assert raised.value.__context__ is None


def test_hooks_on_a_with_statement_nest_by_rank(module):
    def hook_for(rank):
        def hook():
            entered.append(rank)
            yield

        return hook

    entered = []
    for rank in (1, 0, 2):
        Edits(rank).surround(module.locked, part="lock")(hook_for(rank))
    assert (module.locked(1), entered) == (2, [0, 1, 2])


@pytest.mark.parametrize("text", ["* 99", "+ 2", "* other", "* ("])
def test_source_that_changed_on_disk_is_refused(text, module, tmp_path):
    (tmp_path / "lookalike.py").write_text(SOURCE.replace("* 2", text, 1))
    with pytest.raises(StandDown, match="differs"):
        Edits().redirect(module.scaled, {"math.floor": math.ceil})
    assert module.scaled(1.5) == 2


def test_redirect_changes_one_function(module):
    edits, stock = Edits(), module.scaled.__code__
    edits.redirect(module.scaled, {"math.floor": math.ceil})
    assert (module.scaled(1.5), module.floored(1.5)) == (4, 1)
    with pytest.raises(StandDown, match="doesn't use"):
        edits.redirect(module.scaled, {"math.sqrt": abs})
    edits.undo()
    assert module.scaled.__code__ is stock


def test_surround_sees_arguments_results_and_errors(module):
    def hook(x):
        if x == 0:
            return Return("early")
        try:
            return Return((yield) + 1)
        except Failed as failure:
            return Return("caught") if type(failure.error) is TypeError else None

    Edits().surround(module.scaled)(hook)
    assert [module.scaled(x) for x in (0, 2, "text")] == ["early", 5, "caught"]
    with pytest.raises(OverflowError):
        module.scaled(math.inf)


def test_surround_adds_no_frame(module):
    @Edits().surround(module.caller)
    def hook():
        yield

    assert module.caller() == "test_surround_adds_no_frame"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_hooks_nest_by_rank_whatever_the_order_of_applying(order, module):
    def hook_for(rank):
        return lambda: (entered.append(rank), (yield), None)[-1]

    entered, made = [], [Edits(rank) for rank in range(3)]
    for rank in order:
        made[rank].surround(module.floored)(hook_for(rank))
    module.floored(1)
    made[order[0]].undo()
    module.floored(1)
    assert entered == [0, 1, 2, *sorted(order[1:])]


def functions_of_torch():
    sources = (
        torch.fx.graph,
        torch.fx._symbolic_trace,
        torch._ops,
        torch.nn.modules.module,
        torch.export._trace,
    )
    functions = (function for each in sources for function in functions_in(each))
    return [
        each
        for each in functions
        if each.__code__.co_filename.endswith(".py")
        and each.__code__.co_name not in ("<lambda>", "__annotate__")
    ]


def instructions(code):
    """Python loads a method in one of two ways, by whether its file imports the name before the dot."""
    steps = [step for each in code_tree(code) for step in dis.get_instructions(each)]
    named = [
        step for step in steps if step.opcode in (*dis.hasname, *dis.haslocal, *dis.hasconst, *dis.hasfree)
    ]
    return [
        (step.opname.replace("METHOD", "ATTR"), step.argval)
        for step in named
        if type(step.argval) is not CodeType
    ]


@given(st.sampled_from(functions_of_torch()))
def test_recompiling_with_no_change_gives_the_same_code(function):
    stock = rewrite.stock_code(function.__code__)
    again = rewrite.recompile(Source(stock, function.__globals__), [])
    assert instructions(again) == instructions(stock)
    assert {line for *_, line in again.co_lines()} == {line for *_, line in stock.co_lines()}


def test_a_name_that_this_build_lacks_can_be_redirected(module):
    module.math = object()
    Edits().redirect(module.floored, {"math.floor": lambda x: "ours"})
    assert module.floored(1) == "ours"


def test_the_nodes_that_all_syntax_trees_share_are_left_alone(module):
    Edits().surround(module.floored)(lambda: (yield))
    assert not [
        node for node in ast.walk(ast.parse("x = y")) if isinstance(node, ast.expr_context) and vars(node)
    ]
