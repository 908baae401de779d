"""What the package costs a single-threaded program: patched time over stock time, interleaved in one run.

Start-up and import are timed in fresh interpreters. The rest is timed in one process that applies and
reverts the patches between rounds, so that both sides share a memory layout.
"""

import argparse
import gc
import math
import os
import statistics
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType

import torch

import torchfix_fx

X = torch.ones(4, 16)
MODEL = torch.nn.Sequential(
    *(torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU()) for _ in range(8))
)


def small(x):
    return x.sin() / math.sqrt(x.shape[-1])


def whole_model(x):
    return MODEL(x)


def compiled_copy(function, **options):
    return torch.compile(FunctionType(function.__code__.replace(), globals()), backend="aot_eager", **options)


def fastest(work, repeats, calls=1):
    def once():
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls

    return min(once() for _ in range(repeats))


def cold_compile():
    compiled_copy(small)(X)  # Python specialises freshly recompiled functions in their first runs.
    return fastest(lambda: compiled_copy(whole_model)(X), 2)


IN_PROCESS = {
    "eager module call": lambda: fastest(lambda: MODEL(X), 30, 20),
    "cold compile": cold_compile,
    "symbolic_trace": lambda: fastest(lambda: torch.fx.symbolic_trace(MODEL), 30),
}


def in_process(measure, patched):
    torch._dynamo.reset()
    torchfix_fx.apply(strict=True) if patched else torchfix_fx.revert()
    gc.collect()
    gc.disable()
    try:
        return measure()
    finally:
        gc.enable()


def in_new_interpreter(code, patched):
    """Without site, then with the package's start-up line or without it: as if it were not installed."""
    line = "import torchfix_fx.hook; torchfix_fx.hook.install()" if patched else "pass"
    timed = f"import os, sys, time; sys.path[:] = {sys.path!r}; t = time.perf_counter(); {line}; {code}"
    ending = "; print(time.perf_counter() - t, flush=True); os._exit(0)"
    return float(subprocess.check_output([sys.executable, "-S", "-c", timed + ending], timeout=120))


def import_from_inside(rounds):
    """Both sides from one import, since whole imports vary by more than the package costs."""
    code = """
import time, torchfix_fx.hook as hook
spent, tell = [], hook._tell_engine
hook._tell_engine = lambda: (spent.append(-time.perf_counter()), tell(), spent.append(time.perf_counter()))
start = time.perf_counter()
import torch
print(time.perf_counter() - start, sum(spent))
"""
    outputs = [subprocess.check_output([sys.executable, "-c", code], timeout=120) for _ in range(rounds)]
    whole, ours = map(typical, zip(*(map(float, output.split()) for output in outputs), strict=True))
    report("import torch, timed from inside", whole - ours, whole)


def compare(name, measure, rounds):
    times = {False: [], True: []}
    for round_number in range(rounds):
        for patched in (False, True) if round_number % 2 else (True, False):
            times[patched].append(measure(patched))
    report(name, typical(times[False]), typical(times[True]))


def typical(times):
    """The mean of the fastest third: other work on the machine only ever adds time."""
    return statistics.mean(sorted(times)[: len(times) // 3 or 1])


def report(name, stock, patched):
    cost = f"+{(patched - stock) * 1e3:.1f} ms" if name.startswith("Python") else f"x{patched / stock:.3f}"
    print(f"| {name} | {stock * 1e3:.4g} | {patched * 1e3:.4g} | {cost} |", flush=True)


def cold_start(threads):
    """Every thread makes the same first call, forward and backward."""
    torch._dynamo.reset()
    compiled, start = compiled_copy(whole_model), time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda _: compiled(X).sum().backward(), range(threads), timeout=120))
    return time.perf_counter() - start


def memory_after_threads():
    compiled = compiled_copy(small, dynamic=False)

    def request():
        with torch._dynamo.config.patch(verbose=False):
            compiled(X)
        torch.fx.traceback.get_current_meta()

    def heap_after(count):
        for _ in range(count):
            thread = threading.Thread(target=request)
            thread.start()
            thread.join(60)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    request()
    tracemalloc.start()
    before = heap_after(500)
    first, second = heap_after(10_000), heap_after(10_000)
    print(
        f"\nPython's heap after 10,000 short-lived threads: {first - before:+,} bytes; 10,000 more: {second - first:+,}"
    )


def memory_after_findings():
    from torchfix_fx.recording import journal

    tracemalloc.clear_traces()
    for done, count in ((0, 100_000), (100_000, 1_000_000)):
        for number in range(done, count):
            journal.add(journal.finding("trace", f"traced model {number}", "model.py:1"))
        print(f"Python's heap after {count:,} findings: {tracemalloc.get_traced_memory()[0]:+,} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(
        f"torch {torch.__version__}, Python {sys.version.split()[0]}, {os.cpu_count()} cores, {rounds} rounds\n"
    )
    print("| what | stock ms | patched ms | cost |\n|---|---|---|---|")
    compare("Python start-up without torch", lambda patched: in_new_interpreter("pass", patched), rounds)
    compare("import torch", lambda patched: in_new_interpreter("import torch", patched), rounds)
    import_from_inside(rounds)
    compiled_copy(whole_model)(X)
    for name, measure in IN_PROCESS.items():
        compare(name, lambda patched, measure=measure: in_process(measure, patched), rounds)
    torchfix_fx.apply(strict=True)
    compare("cold start, patched: 1 thread, 8 threads", lambda many: cold_start(8 if many else 1), rounds)
    memory_after_threads()
    memory_after_findings()


if __name__ == "__main__":
    main()
