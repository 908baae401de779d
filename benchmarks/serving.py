"""Three threads serve a warm model while a fourth compiles: their latency, and how long the compile takes.

Each side runs in a process of its own. Stock torch can only do this from 2.14 on.
"""

import gc
import json
import operator
import os
import statistics
import subprocess
import sys
import threading
import time
from types import FunctionType

import torch

SERVERS, COMPILES, THINK_SECONDS = 3, 3, 0.002
SIDES = {"stock": "1", "patched": "0", "patched, gc.freeze()": "0"}  # With their TORCHFIX_FX_DISABLE.


def forward(model, x):
    return model(x)


def compiled(depth):
    model = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(depth))
    )
    function = torch.compile(FunctionType(forward.__code__.replace(), globals()), backend="aot_eager")
    return torch.no_grad()(lambda: function(model, torch.ones(8, 64)))


def seconds_for(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(side):
    def serve():
        while not done.wait(THINK_SECONDS):
            latencies.append(seconds_for(request))

    def time_collection(phase, _):
        collections[phase].append(time.perf_counter())

    torch.set_num_threads(1)
    request, done, latencies = compiled(4), threading.Event(), []
    collections = {"start": [], "stop": []}
    request()
    if "freeze" in side:
        gc.freeze()
    alone = [seconds_for(compiled(32)) for _ in range(COMPILES)]
    gc.callbacks.append(time_collection)
    for _ in range(SERVERS):
        threading.Thread(target=serve).start()
    beside = [seconds_for(compiled(32)) for _ in range(COMPILES)]
    done.set()
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    longest_collection = max(map(operator.sub, collections["stop"], collections["start"]))
    seconds = (percentiles[49], percentiles[98], max(latencies), longest_collection)
    milliseconds = [round(each * 1e3, 1) for each in seconds]
    return [len(latencies), *milliseconds, *(round(statistics.median(each), 2) for each in (alone, beside))]


def main():
    print(f"torch {torch.__version__}, {os.cpu_count()} cores\n")
    latency = "requests | median ms | p99 ms | worst ms | longest collection ms"
    print(f"| side | {latency} | compile alone s | compile beside them s |")
    print("|---" * 8 + "|")
    for side, disable in SIDES.items():
        env = {**os.environ, "TORCHFIX_FX_DISABLE": disable}
        cells = json.loads(subprocess.check_output([sys.executable, __file__, side], env=env, timeout=600))
        print(f"| {side} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]))) if sys.argv[1:] else main()
