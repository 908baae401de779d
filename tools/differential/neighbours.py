"""The other threads of a process that runs tests."""

import _thread
import asyncio
import contextvars
import math
import queue
import sys
import threading
import time
import traceback
import unittest

import torch
from torch.fx.experimental.proxy_tensor import make_fx

A_DAY = 24 * 3600
faults = []  # What has gone wrong on the busy thread, until the recorder takes it.
_own = threading.local()


def is_the_busy_thread():
    return hasattr(_own, "is_busy")


def start(kind):
    """Idle threads of every shape. With "awake", one first makes a compiled call. With "busy", one more works."""
    ready = threading.Event()

    def stay():
        if kind == "awake":
            compiled(torch.ones(1))
        ready.set()
        threading.Event().wait(A_DAY)

    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(torch.ones(1))
    _start(stay)
    if not ready.wait(100):
        raise TimeoutError("the second thread's compiled call hangs")
    _start_odd_threads()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    if kind == "busy":
        _let_assert_is_look_through_dispatchers()
        _start(_Busy().work)


def _let_assert_is_look_through_dispatchers():
    """FX's tests ask whether an `fx.wrap` function is itself again. It isn't while a thread traces: see limits.md."""
    if dispatchers := sys.modules.get("torchfix_fx.isolation.dispatchers"):
        stock = unittest.TestCase.assertIs
        unittest.TestCase.assertIs = lambda test, *values, **options: stock(
            test, *map(dispatchers.resolve, values), **options
        )


def _start(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


def _start_odd_threads():
    def heartbeat():
        while True:
            time.sleep(0.05)

    _start(contextvars.copy_context().run, time.sleep, A_DAY)  # These three have no frame of their own.
    _start(queue.SimpleQueue().get)
    _thread.start_new_thread(time.sleep, (A_DAY,))
    _start(heartbeat)
    _start(asyncio.new_event_loop().run_forever)
    timer = threading.Timer(A_DAY, print)
    timer.daemon = True
    timer.start()


class _Net(torch.nn.Module):
    """It draws no random numbers, which would move the tests' stream."""

    def __init__(self):
        super().__init__()
        self.gain, self.squash = torch.nn.Parameter(torch.arange(4.0)), torch.nn.Tanh()

    def forward(self, x):
        return self.squash(x * self.gain) / math.sqrt(max(2, 4))


class _Busy:
    def __init__(self):
        self.net, self.x = _Net(), torch.linspace(-1, 1, 4)
        self.expected = {step: step() for step in (self.trace, self.call, self.make_fx)}

    def describe(self, module):
        return [(node.op, str(node.target)) for node in module.graph.nodes], module(self.x).tolist()

    def trace(self):
        return self.describe(torch.fx.symbolic_trace(self.net))

    def make_fx(self):
        return self.describe(make_fx(self.net)(self.x))

    def call(self):
        return self.net(self.x).tolist(), torch.compiler.is_compiling(), repr(math.pow(2, 3))

    def work(self):
        _own.is_busy = True
        while True:
            for step, expected in self.expected.items():
                try:
                    if (result := step()) != expected:
                        faults.append(f"{step.__name__} gave {result}")
                except Exception:
                    faults.append(f"{step.__name__} raised {traceback.format_exc(-1)}")
                time.sleep(0.01)  # Without a rest, the tests would take many times as long.
