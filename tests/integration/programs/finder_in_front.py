"""Imports torch through a finder that asks no other. Prints whether a trace is then hidden from other threads."""

import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import PathFinder


class DirectFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, path) if name == "torch" else None


def stand_still(x):
    tracing.set()
    assert looked.wait(60)
    return x


sys.meta_path.insert(0, DirectFinder)
torch = importlib.import_module("torch")
importlib.import_module("torch._dynamo")

tracing, looked = threading.Event(), threading.Event()
trace = ThreadPoolExecutor(1).submit(torch.fx.symbolic_trace, stand_still)
assert tracing.wait(60)
print("visible" if torch.fx._symbolic_trace.is_fx_tracing() else "hidden")
looked.set()
trace.result(60)
