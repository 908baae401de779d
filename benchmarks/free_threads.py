"""Warm calls a second on two threads and in two processes. Run it on a free-threaded Python.

The eager rows show how much of the gap has nothing to do with compiling.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

import torchfix_fx

SECONDS = 1.5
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


def compare(name, *arguments):
    calls_a_second(*arguments, 0.1)
    totals = []
    for make_pool in (
        ThreadPoolExecutor,
        lambda size: ProcessPoolExecutor(size, multiprocessing.get_context("fork")),
    ):
        with make_pool(2) as pool:
            totals.append(
                sum(each.result(60) for each in [pool.submit(calls_a_second, *arguments) for _ in range(2)])
            )
    print(f"| {name} | {totals[0]:,.0f} | {totals[1]:,.0f} | {totals[0] / totals[1]:.2f} |", flush=True)


def main():
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}, GIL {torchfix_fx.status()['gil']}\n")
    print("| call | two threads | two processes | ratio |\n|---|---|---|---|")
    compare("compiled, width 16", 16, True)
    compare("compiled, width 512", 512, True)
    torchfix_fx.revert()
    compare("stock, compiled, width 16", 16, True)
    compare("stock, eager, width 16", 16, False)


if __name__ == "__main__":
    main()
