"""Which exceptions are the package's own, and which have to reach the program."""

import bdb
import ctypes
import signal
import sys
import threading
from unittest import mock

import pytest

from torchfix_fx.editing import Hook, context_with_fallback, faults, for_the_program


@pytest.fixture(autouse=True)
def failures(monkeypatch):
    monkeypatch.setattr(faults, "failures", {})
    return faults.failures


def throw(error):
    raise error


def run_around(action, body=bool):
    def hook():
        action()
        yield

    with Hook(hook, "patch").run():
        return body()


def test_a_fault_is_logged_once_and_the_body_runs(failures, caplog):
    for error in (KeyError("first"), ValueError("second")):
        assert run_around(lambda error=error: throw(error), lambda: "ran") == "ran"
    (message,) = caplog.messages
    assert "first" in failures["patch"].reason and __file__ in message


def test_the_bodys_exception_outlasts_a_fault_in_the_cleanup(failures):
    def hook():
        try:
            yield
        finally:
            raise KeyError

    with pytest.raises(ValueError) as raised, Hook(hook, "patch").run():
        raise ValueError
    assert raised.value.__context__ is None and "patch" in failures


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, RecursionError, MemoryError, bdb.BdbQuit])
def test_what_is_always_the_programs(kind, failures):
    with pytest.raises(kind):
        run_around(lambda: throw(kind()))
    assert not failures


def test_a_call_that_a_hook_makes_for_the_program(failures):
    with pytest.raises(ValueError):
        run_around(lambda: for_the_program(int, "no number"))
    assert not failures


class Late(Exception):
    pass


def without_its_arguments(number, frame):
    del number, frame
    raise Late


class Handler:
    def __call__(self, number, frame):
        del number, frame
        raise Late


@pytest.mark.parametrize(
    "handler",
    [lambda number, frame: throw(Late()), lambda *_: throw(Late()), without_its_arguments, Handler()],
)
def test_a_signal_handlers_exception(handler, failures):
    earlier = signal.signal(signal.SIGUSR2, handler)
    try:
        with pytest.raises(Late):
            run_around(lambda: signal.raise_signal(signal.SIGUSR2))
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert not failures


@pytest.mark.parametrize("kind", [Late, RuntimeError])
def test_an_exception_that_another_thread_sends(kind, failures):
    def get_sent_one():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(threading.get_ident()), ctypes.py_object(kind)
        )
        for _ in range(1000):
            threading.get_ident()

    with pytest.raises(kind):
        run_around(get_sent_one)
    assert not failures


def test_arguments_that_the_body_refuses_too_are_no_fault_of_ours(failures):
    with pytest.raises(ValueError):
        run_around(lambda: int("no number"), lambda: int("no number"))
    assert not failures


def test_a_context_manager_falls_back_on_stocks(failures):
    settings = {}
    with context_with_fallback("patch", lambda *args, **kwargs: sys.missing, mock.patch.dict)(
        settings, on=True
    ):
        assert settings == {"on": True}
    assert not settings and "patch" in failures


def test_a_stand_in_falls_back_but_never_repeats_a_call_that_failed(failures):
    def stock(value):
        calls.append(value)
        return 1 / value

    calls = []
    with pytest.raises(ZeroDivisionError):
        faults.with_fallback("patch", lambda value: stock(value), stock)(0)
    with pytest.raises(TypeError, match="stock"):
        faults.with_fallback("patch", lambda value: stock(value), stock)()
    assert calls == [0] and not failures
    assert faults.with_fallback("patch", lambda value: sys.missing, stock)(2) == 0.5 and "patch" in failures
