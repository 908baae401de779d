"""Runs a mix of GPU threads for some minutes, checking every value, and reports whether memory stays flat.

The mix: graphed inference and training on long-lived threads, a thread per request, compiled
flex_attention, eager work that draws and synchronizes, and a steady trickle of compiles and traces.
"""

import argparse
import copy
import faulthandler
import gc
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import FunctionType

import torch
from torch.nn.functional import scaled_dot_product_attention

import torchfix_fx


def check(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)


def formula(x):
    return (x @ x).sin() + 1


def loss_of(model, x):
    return model(x).square().sum()


def make_jobs():
    """Each job is a step to repeat, and whether it has a stream of its own."""
    graphed, graphed_loss = (torch.compile(each, mode="reduce-overhead") for each in (formula, loss_of))
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8)).cuda()

    def infer():
        x = torch.randn(64, 64, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        check(graphed(x), formula(x))

    def trainer():
        replica, reference = copy.deepcopy(model), copy.deepcopy(model)

        def train():
            x = torch.randn(16, 64, device="cuda")
            for each, run in ((replica, graphed_loss), (reference, loss_of)):
                each.zero_grad()
                run(each, x).backward()
            check(replica[0].weight.grad, reference[0].weight.grad)

        return train

    def request():
        with ThreadPoolExecutor(2) as pool:
            for future in [pool.submit(infer) for _ in range(2)]:
                future.result(120)

    def attend():
        q = torch.randn(1, 2, 256, 64, device="cuda", requires_grad=True)
        outputs = (
            torchfix_fx.compiled_flex_attention("cuda")(q, q, q),
            scaled_dot_product_attention(q, q, q),
        )
        check(*(torch.autograd.grad(out.sum(), q)[0] for out in outputs))

    def disturb():
        x = torch.randn(64, 64, device="cuda")
        torch.cuda.synchronize()
        check(torch.fx.symbolic_trace(model)(x), model(x))

    def compile_anew():
        x, function = torch.randn(64, 64, device="cuda"), FunctionType(formula.__code__.replace(), globals())
        compiled = torch.compile(function, mode="reduce-overhead")
        for _ in range(3):
            check(compiled(x), formula(x))
        torch._dynamo.eval_frame.reset_code(function.__code__)
        time.sleep(3)

    return {
        "infer": (infer, False),
        "infer on a stream": (infer, True),
        "train": (trainer(), False),
        "train on a stream": (trainer(), True),
        "thread per request": (request, False),
        "flex_attention": (attend, True),
        "eager and FX": (disturb, False),
        "compile and record": (compile_anew, True),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    seconds = parser.parse_args().seconds
    faulthandler.dump_traceback_later(seconds + 60, exit=True)
    counts, faults, stop = Counter(), [], threading.Event()

    def repeat(name, step, own_stream):
        with torch.cuda.stream(torch.cuda.Stream()) if own_stream else nullcontext():
            while not stop.is_set():
                try:
                    step()
                    counts[name] += 1
                except Exception:
                    faults.append(f"{name}: {traceback.format_exc(-8)}")
                    stop.set()

    threads = [
        threading.Thread(target=repeat, args=(name, *job), daemon=True) for name, job in make_jobs().items()
    ]
    torch.cuda.synchronize()
    for thread in threads:
        thread.start()
    reserved = []
    while len(reserved) < 10 and not stop.wait(seconds / 10):
        gc.collect()
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved() >> 20)
    stop.set()
    for thread in threads:
        thread.join(50)
    print(f"steps: {dict(counts)}\nreserved MiB at each tenth of the run: {reserved}")
    if not faults and max(reserved[7:]) > 1.2 * max(reserved[2:5]):
        faults.append("memory grew")
    print("\n".join(faults) or "no error or wrong value, and flat memory")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
