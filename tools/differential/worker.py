"""Runs in the environment under test. For each job that it reads, it runs one test file in a fork."""

import gc
import json
import os
import sys
import tempfile
from pathlib import Path

import dropped_names
import neighbours
import pytest
import sympy.core.random
import torch
import torch._dynamo.test_case
import torch._inductor.compile_fx
from recorder import Recorder

PYTEST = ["--noconftest", "--assert=plain", "--tb=no", "-p", "no:cacheprovider", "-p", "no:faulthandler"]


def bypass_inductor():
    """The C++ compiler would take nine tenths of the time, and the package has no part in its work."""
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    torch._inductor.compile_fx.compile_fx = lambda graph, inputs, *args, **kwargs: aot_eager(graph, inputs)


def recorded(job):
    output = Path(job["output"])
    return {json.loads(line)["test"] for line in output.read_text().splitlines()}


def run_file(job, scratch):
    for stream in (1, 2):
        os.dup2(os.open(job["output"] + ".log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.chdir(scratch)
    sys.path[:0] = [str(Path(job["path"]).parent), job["tests"]]
    if Path(job["path"]).parent.name == "export":
        dropped_names.fill_in_overloads(job["tests"])
    if Path(job["path"]).name in ("test_repros.py", "test_dynamic_shapes.py"):
        dropped_names.fit_guard_hook()
    if Path(job["tests"]).name == "diffusers":
        # Its tests assign backend flags, which importing torch's test utilities has forbidden.
        torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
    if not job["inductor"]:
        bypass_inductor()
    if job["watch"]:
        sys.modules["torchfix_fx"].watch()
    torch.manual_seed(0)  # A few tests draw, and don't seed.
    neighbours.start(job["mode"])
    pytest.main([*PYTEST, "-c", os.devnull, job["path"]], [Recorder(job, recorded(job))])
    sys.stdout.flush()


def run(job):
    """After a crash or a hang, carry on with the next test."""
    Path(job["output"]).write_text("")
    while True:
        before = recorded(job)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            if (child := os.fork()) == 0:
                try:
                    run_file(job, scratch)
                    os._exit(0)
                finally:
                    os._exit(1)
            if os.waitpid(child, 0)[1] == 0 or recorded(job) == before:
                return


def main():
    sys.path.remove(os.path.dirname(__file__))
    sympy.core.random.seed(0)  # It checks facts in a shuffled order, and so runs other frames each time.
    dropped_names.fill_in()
    torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(1))  # Its imports serve every fork.
    gc.freeze()  # Many tests collect garbage, which would walk all of torch each time.
    for line in sys.stdin:
        run(json.loads(line))
        print("finished on torch", torch.__version__, flush=True)
    os._exit(0)  # With the collector frozen, extensions would report leaks.


if __name__ == "__main__":
    main()
