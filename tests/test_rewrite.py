"""Recompiling functions, on a module that stands for one of torch's."""

import importlib
import sys

import pytest

from torchfix_fx.check.harness import Task
from torchfix_fx.edits import Edits

SOURCE = """
import contextlib
flag = False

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


def test_source_that_changed_on_disk_is_refused(module, tmp_path):
    (tmp_path / "lookalike.py").write_text(SOURCE.replace("return flag", "return flag or other"))
    with pytest.raises(LookupError, match="differs"):
        Edits().per_thread(module, flag=bool)
