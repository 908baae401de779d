"""A pytest plugin that writes down each test's verdict, graphs, compiles, graph breaks and warnings."""

import faulthandler
import functools
import json
import os
import re
import time
import zlib

import neighbours
import pytest
import torch
from torch._dynamo import convert_frame, exc

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


def without_numbers(text):
    """Addresses, and the counters in generated names, differ from run to run."""
    return re.sub(r"0x[0-9a-f]+|[0-9a-f]{8}(_[0-9a-f]{4,})+|\d+", "", text)


def describe(value):
    if type(value) in (list, tuple):
        return [describe(each) for each in value]
    if type(value) is dict:
        return [describe(each) for each in value.values()]
    if type(value) is torch.fx.Node:
        return without_numbers(value.name)
    if type(value) is int and value > 2**32:
        return "an address"
    if type(value) in PLAIN:
        return without_numbers(value) if type(value) is str else repr(value)
    return without_numbers(value.__name__) if callable(value) and hasattr(value, "__name__") else "?"


class Recorder:
    def __init__(self, job, done):
        self.job, self.done, self.record = job, done, self.blank(None)
        self.count_calls(convert_frame, "_compile", "compiles")
        self.count_calls(exc.Unsupported, "__init__", "graph breaks")
        stock_init = torch.fx.Node.__init__

        @functools.wraps(stock_init)
        def note_node(node, graph, name, op, target, args, kwargs, *rest, **named):
            stock_init(node, graph, name, op, target, args, kwargs, *rest, **named)
            if not neighbours.is_the_busy_thread():
                line = repr(describe([op, target, args, kwargs]))
                self.record["graphs"] = zlib.crc32(line.encode(), self.record["graphs"])

        torch.fx.Node.__init__ = note_node

    @staticmethod
    def blank(test):
        return {
            "test": test,
            "verdict": "crashed",
            "graphs": 0,
            "compiles": 0,
            "graph breaks": 0,
            "warnings": [],
        }

    def count_calls(self, owner, name, field):
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def counted(*args, **kwargs):
            self.record[field] += 1
            return stock(*args, **kwargs)

        setattr(owner, name, counted)

    def write(self, record):
        with open(self.job["output"], "a") as output:
            print(json.dumps(record), file=output)

    @staticmethod
    def name_of(item):
        return item.nodeid.partition("::")[2]

    def is_wanted(self, item):
        name = self.name_of(item)
        if name in self.done or hasattr(getattr(item, "obj", None), "op"):
            return False
        if self.job["only"] is not None:
            return name in self.job["only"]
        is_sweep = re.search(r"OpInfo|ModuleInfo|Operators|TestVisionTracing", name)
        is_sampled = zlib.crc32(name.encode()) % self.job["one_in"] == 0
        return is_sampled and not is_sweep and re.search(self.job["names"], name.rpartition("::")[2])

    def pytest_collection_modifyitems(self, items):
        items[:] = filter(self.is_wanted, items)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item):
        self.record, start = self.blank(self.name_of(item)), time.monotonic()
        self.write(self.record)  # This line stands if the process dies.
        self.record["verdict"] = "passed"
        faulthandler.dump_traceback_later(self.job["seconds"], exit=True, file=2)
        result = yield
        faulthandler.cancel_dump_traceback_later()
        if neighbours.faults:
            self.record["busy thread"] = "faults"
            self.record.setdefault("error", neighbours.faults[0][-400:])
            neighbours.faults.clear()
        self.write({**self.record, "seconds": round(time.monotonic() - start, 2)})
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        if call.excinfo is not None:
            self.record["error"] = call.excinfo.exconly()[:400]
            item.repr_failure = lambda *args, **kwargs: "failed"  # Laying out a traceback is slow.
        report = yield
        if not report.passed and self.record["verdict"] == "passed":
            self.record["verdict"] = report.outcome
        self.record.update(item.user_properties)  # What the project's own programs observed.
        return report

    def pytest_warning_recorded(self, warning_message):
        found = warning_message
        if found.category is not ResourceWarning:  # Those come whenever the collector runs.
            place = f"{without_numbers(os.path.basename(found.filename))}:{found.lineno}"
            line = f"{place} {found.category.__name__} {without_numbers(str(found.message))[:80]}"
            self.record["warnings"] = sorted({*self.record["warnings"], line})
