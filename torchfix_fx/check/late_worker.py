"""A program whose main thread returns at once, for the scenarios in which a worker carries on after that."""

import sys
import threading
from importlib import import_module

import torch

from torchfix_fx.check.harness import WAIT_SECONDS, expect, warm_call


def import_inductor() -> None:
    import_module("torch._inductor.compile_fx")
    warm_call()


def build_kernel() -> None:
    """This is how Inductor hands over each C++ kernel. A real one would take a compiler, and many seconds."""
    submit = torch._inductor.async_compile.AsyncCompile.submit
    with (file_lock := threading.Lock()):
        job = submit(lambda: file_lock.acquire(timeout=WAIT_SECONDS))
    expect(job.result(WAIT_SECONDS), "hung: the job waited for a lock that its submitter held")
    expect(isinstance(submit(lambda: 1 / 0).exception(WAIT_SECONDS), ZeroDivisionError), "an error was lost")


def carry_on(work: str) -> None:
    threading.main_thread().join(WAIT_SECONDS)
    try:
        build_kernel() if work == "build" else import_inductor()
        print("ok")
    except Exception as error:
        print(repr(error))


if __name__ == "__main__":
    if sys.argv[1] == "build":
        import_module("torch._inductor.compile_fx")
    threading.Thread(target=carry_on, args=sys.argv[1:]).start()
