"""Warm calls a second on two threads and in two processes. Run it on a free-threaded Python.

Each side runs in a process of its own. The eager rows show how much of the gap has nothing to do with compiling.
"""

import itertools
import multiprocessing
import operator
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

import torchfix_fx

SECONDS, ROUNDS = 0.3, 21
LAYERS = {width: torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU()) for width in (16, 512)}
COMPILED = {
    width: torch.compile(layers, backend="aot_eager", dynamic=False) for width, layers in LAYERS.items()
}


@torch.no_grad()
def calls_a_second(width, is_compiled, seconds=SECONDS):
    function, x = (COMPILED if is_compiled else LAYERS)[width], torch.ones(64, width)
    count, end = 0, time.perf_counter() + seconds
    while not count or time.perf_counter() < end:
        function(x)
        count += 1
    return count / seconds


def total(pool, arguments):
    with pool:
        return sum(each.result(60) for each in [pool.submit(calls_a_second, *arguments) for _ in range(2)])


def compare(name, *arguments):
    calls_a_second(*arguments, 0.1)
    fork = multiprocessing.get_context("fork")
    rounds = [
        (total(ThreadPoolExecutor(2), arguments), total(ProcessPoolExecutor(2, fork), arguments))
        for _ in range(ROUNDS)
    ]
    threads, processes = map(statistics.median, zip(*rounds, strict=True))
    # Neighbouring measurements share the machine's drift, so their ratio is steadier than that of the medians.
    low, ratio, high = statistics.quantiles(itertools.starmap(operator.truediv, rounds))
    print(
        f"| {name} | {threads:,.0f} | {processes:,.0f} | {ratio:.2f} | {low:.2f} to {high:.2f} |", flush=True
    )


def measure(side):
    torch.set_num_threads(1)
    compare(f"{side}, compiled, width 16", 16, True)
    compare(f"{side}, compiled, width 512", 512, True)
    compare(f"{side}, eager, width 16", 16, False)


def main():
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}, GIL {torchfix_fx.status()['gil']}\n")
    print("| call | two threads | two processes | ratio | middle half |\n|---|---|---|---|---|", flush=True)
    for side, disable in (("stock", "1"), ("patched", "0")):
        env = {**os.environ, "TORCHFIX_FX_DISABLE": disable}
        subprocess.run([sys.executable, __file__, side], env=env, timeout=600, check=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
