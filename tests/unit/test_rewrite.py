"""Recompiling functions, on a module that stands for one of torch's."""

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
from torchfix_fx.editing import modules, rewrite
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.functions import code_tree, functions_in
from torchfix_fx.editing.hooks import Answer
from torchfix_fx.editing.source import Source
from torchfix_fx.errors import StandDown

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

class Child(dict):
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
    edits.per_thread(module, flag=bool)
    with module.raised():
        assert (read(), module.flag, module.Child().get(1)) == (True, True, (True, "flag"))
        assert Task(lambda: (read(), module.flag)).result() == (False, False)
    assert Task(lambda: (setattr(module, "flag", 7), read())[1]).result() == 7
    assert (read(), read.__code__.co_firstlineno) == (False, line)
    with module.raised():  # A call that outlasts the undo.
        edits.undo()
    assert not [name for name in vars(module) if "torchfix" in name]


@pytest.mark.parametrize("text", ["* 99", "+ 2", "* other", "* ("])
def test_source_that_changed_on_disk_is_refused(text, module, tmp_path):
    (tmp_path / "lookalike.py").write_text(SOURCE.replace("* 2", text))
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
            return Answer("early")
        try:
            return Answer((yield) + 1)
        except TypeError:
            return Answer("caught")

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
