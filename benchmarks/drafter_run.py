"""One measured run of the drafter trainer, in one mode. drafters.py starts it and reads its report."""

import argparse
import contextlib
import gc
import json
import os
import sys
import threading
import time
import warnings
from pathlib import Path

import torch
import torch._dynamo
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

# name: (model width, draft tokens per step, context lengths)
SIZES = {"small": (1024, 4096, (4096, 5120, 6144)), "large": (4096, 16384, (16384, 20480, 24576))}
HEAD, GROUP = 64, 16


def thread_local_flag():
    """The smallest fix for the FX error: a flag per thread, and nothing else."""
    fx, local = torch.fx._symbolic_trace, threading.local()
    stock_trace = fx.Tracer.trace

    def trace(*args, **kwargs):
        local.depth = getattr(local, "depth", 0) + 1
        try:
            return stock_trace(*args, **kwargs)
        finally:
            local.depth -= 1

    fx.Tracer.trace = trace
    fx.is_fx_symbolic_tracing = lambda: getattr(local, "depth", 0) > 0 and fx._is_fx_tracing_flag


class Drafter(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = nn.Linear(width, width // 4), nn.Linear(width, width // 4)
        self.attention = torch.compile(flex_attention)

    def forward(self, x, context, mask):
        both = torch.cat([context, x], 1)
        q, k, v = (
            each.unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for each in (self.query(x), self.key(both), self.value(both))
        )
        return x + self.out(
            self.attention(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2).flatten(2)
        )


def block_mask(tokens, length, device, windowed):
    """Each group of draft tokens sees a prefix of the context, and itself."""
    reach = torch.linspace(1, length - 1, tokens // GROUP, device=device).long()
    start = torch.tensor(length, device=device)

    def prefix(batch, head, q, kv):
        return (kv < reach[q // GROUP]) | ((kv >= start) & ((kv - start) // GROUP == q // GROUP))

    def window(batch, head, q, kv):
        return prefix(batch, head, q, kv) & (kv > reach[q // GROUP] - 2048)

    return create_block_mask(
        window if windowed else prefix, None, None, tokens, length + tokens, device=device
    )


def loss_of(model, x, context, mask):
    return model(x, context, mask).float().square().mean()


class Worker:
    def __init__(self, index, size, gate, graphs):
        width, self.tokens, lengths = SIZES[size]
        self.device, self.gate = torch.device("cuda", index % torch.cuda.device_count()), gate
        self.model = Drafter(width).to(self.device, torch.bfloat16)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.batches = [
            (
                torch.randn(1, length, width, device=self.device, dtype=torch.bfloat16),
                [block_mask(self.tokens, length, self.device, windowed) for windowed in (False, True)],
            )
            for length in lengths
        ]
        self.stream = torch.cuda.Stream(self.device)
        self.loss = torch.compile(loss_of, mode="reduce-overhead") if graphs else loss_of
        self.steps, self.errors, self.windowed = [], [], False
        self.recompile = []  # When its first windowed step began and ended.

    def step(self):
        context, masks = self.batches[len(self.steps) % len(self.batches)]
        windowed, began = self.windowed, time.time()
        with torch.cuda.stream(self.stream):
            with self.gate:
                self.optimizer.zero_grad()
                loss = self.loss(self.model, context[:, : self.tokens].clone(), context, masks[windowed])
                loss.backward()
            self.optimizer.step()
            if not loss.isfinite().item():
                raise ValueError("the loss is not finite")
        self.steps.append(time.time())
        if windowed and not self.recompile:
            self.recompile = [began, self.steps[-1]]

    def run(self, stop):
        while not stop.is_set():
            try:
                self.step()
            except Exception as error:
                self.errors.append(f"{type(error).__name__}: {' '.join(str(error).split())[:60]}")
                time.sleep(0.02)


def wait_until(condition, workers, patience):
    """False if a worker went without a step for `patience` seconds first."""
    began = time.time()
    while not condition():
        if any(time.time() - max([began, *worker.steps[-1:]]) > patience for worker in workers):
            return False
        time.sleep(0.05)
    return True


def meet(folder, name, index, count):
    """A barrier for the processes of one-process-per-drafter mode. Returns its test."""
    Path(folder, f"{name}.{index}").touch()
    return lambda: sum(entry.startswith(name) for entry in os.listdir(folder)) >= count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (
        ("mode", str),
        ("size", str),
        ("folder", str),
        ("seconds", float),
        ("patience", float),
    ):
        parser.add_argument(name, type=kind)
    parser.add_argument("processes", type=int)
    parser.add_argument("indices", type=int, nargs="+")
    parser.add_argument("--graphs", action="store_true")
    parser.add_argument("--no-recompile", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    if options.mode == "torchfix-fx" and "torchfix_fx" not in sys.modules:
        sys.exit("the package is not installed for this Python")
    elif options.mode == "flag-false":
        torch.fx._symbolic_trace.is_fx_symbolic_tracing = lambda: False
    elif options.mode == "thread-local-flag":
        thread_local_flag()
    elif options.mode == "force-compile":
        torch._dynamo.config.force_compile_during_fx_trace = True
    elif options.mode == "no-error":
        torch._dynamo.config.error_on_nested_fx_trace = False
    gate = threading.RLock() if options.mode == "lock" else contextlib.nullcontext()
    workers = [Worker(index, options.size, gate, options.graphs) for index in options.indices]
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    began, stop = time.time(), threading.Event()
    if options.mode == "stock-warmed":
        for worker in workers * 6:
            worker.step()
    threading.Thread(target=conduct, args=(options, workers, began, stop)).start()
    if options.mode == "processes":
        workers[0].run(stop)  # Stock torch has CUDA graphs for the main thread only.
    else:
        for worker in workers:
            threading.Thread(target=worker.run, args=(stop,), daemon=True).start()
    threading.Event().wait(3600)


def conduct(options, workers, began, stop):
    """Take the workers through the phases, write the report and end the process."""

    def phase(name, condition):
        if not wait_until(condition, workers, options.patience):
            return False
        return wait_until(meet(options.folder, name, options.indices[0], options.processes), [], 0)

    steady = None
    collections = []  # Start and end times, in turn. A full collection stops every thread.
    gc.callbacks.append(lambda _, info: info["generation"] == 2 and collections.append(time.time()))
    finished = phase("warm", lambda: all(len(worker.steps) >= 20 for worker in workers))
    if finished:
        start = time.time()
        finished = phase("steady", lambda: time.time() > start + options.seconds)
        steady = [start, start + options.seconds]
    if finished and options.mode != "stock-warmed" and not options.no_recompile:
        first = [worker for worker, index in zip(workers, options.indices, strict=True) if index == 0]
        for worker in first:
            worker.windowed = True
        finished = phase("recompile", lambda: all(worker.recompile for worker in first))
        time.sleep(0.5)  # So that a pause which spans the end of the recompile is seen whole.
    stop.set()
    report = {
        "finished": finished,
        "began": began,
        "steady": steady,
        "collections": list(zip(collections[::2], collections[1::2], strict=False)),
        "peak_bytes": sum(
            torch.cuda.max_memory_allocated(device) for device in {each.device for each in workers}
        ),
        "workers": [
            {name: getattr(worker, name) for name in ("tokens", "steps", "errors", "recompile")}
            for worker in workers
        ],
    }
    Path(options.folder, f"report.{options.indices[0]}").write_text(json.dumps(report))
    os._exit(0)  # Deadlocked threads would hold up a normal exit.


if __name__ == "__main__":
    main()
