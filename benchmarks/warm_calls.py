"""What the package, and watching, add to a warm compiled call.

Two forks of one warmed process take turns at short bursts, so that they share a memory layout and meet the same
machine. One has the patches reverted. The figure is the median ratio of neighbouring bursts, over several pairs
of forks. The first row compares stock with stock, and so shows the noise.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import FunctionType

import torch

import torchfix_fx

BURSTS, CALLS = 11, 200
X, LAYERS = (
    torch.ones(4, 16),
    torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 16)),
)
SET_UPS = {"stock": torchfix_fx.revert, "watched": torchfix_fx.watch}


def trivial(x):
    return x + 1


def model(x):
    return LAYERS(x)


def serve_bursts(pipe, side, function, options, threads, backward):
    def calls(_):
        for _ in range(CALLS // threads):
            result = compiled(X)
            if backward:
                result.sum().backward()

    if side in SET_UPS:
        SET_UPS[side]()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Two cores are never quite alike.
    compile_it = torchfix_fx.compile_in_background if side == "background" else torch.compile
    compiled = compile_it(
        FunctionType(function.__code__.replace(), globals()), backend="aot_eager", **options
    )
    compiled(X)
    torchfix_fx.wait_for_compiles()
    with ThreadPoolExecutor(threads) as pool:
        while pipe.recv():
            began = time.process_time()
            list(pool.map(calls, range(threads), timeout=120)) if threads > 1 else calls(0)
            pipe.send((time.process_time() - began) / CALLS)


def burst(pipe):
    pipe.send(True)
    if not pipe.poll(120):
        raise TimeoutError("a side hangs")
    return pipe.recv()


def median_interval(values):
    """The 95% interval: of n values, n/2 lie below the true median, give or take the square root of n."""
    ordered, middle, reach = sorted(values), len(values) // 2, math.ceil(math.sqrt(len(values)))
    return ordered[middle - reach], ordered[middle + reach]


def compare(pairs, name, sides, function=trivial, threads=1, backward=False, **options):
    context, ratios, times = multiprocessing.get_context("fork"), [], []
    for _ in range(pairs):
        pipes = [context.Pipe() for _ in sides]
        for side, (_, theirs) in zip(sides, pipes, strict=True):
            arguments = (theirs, side, function, options, threads, backward)
            context.Process(target=serve_bursts, args=arguments, daemon=True).start()
        rounds = [[burst(ours) for ours, _ in pipes] for _ in range(BURSTS)]
        ratios.append(statistics.median(second / first for first, second in rounds))
        times += [first for first, _ in rounds]
        for ours, _ in pipes:
            ours.send(False)
    low, high = median_interval(ratios)
    cells = (
        f"{statistics.median(times) * 1e6:.1f} | {statistics.median(ratios):.3f} | {low:.3f} to {high:.3f}"
    )
    print(f"| {name} | {sides[1]} over {sides[0]} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=61, help="of forks, for each row; at least 9")
    row = partial(compare, parser.parse_args().pairs)
    torch.set_num_threads(1)
    torch.compile(lambda x: x.sin(), backend="aot_eager")(X)
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}\n")
    print("| call | sides | µs | ratio | 95% interval |\n|---|---|---|---|---|")
    row("`x + 1`", ("stock", "stock"))
    row("`x + 1`", ("stock", "patched"))
    row("`x + 1`, 8 threads", ("stock", "patched"), threads=8)
    row("`x + 1`, `dynamic=False, fullgraph=True`", ("stock", "patched"), dynamic=False, fullgraph=True)
    row("three layers", ("stock", "patched"), model)
    row("`x + 1`", ("patched", "watched"))
    row("`x + 1`, `fullgraph=True`", ("patched", "watched"), fullgraph=True)
    row("three layers, with backward", ("patched", "watched"), model, backward=True)
    row("`x + 1`", ("patched", "background"))


if __name__ == "__main__":
    main()
