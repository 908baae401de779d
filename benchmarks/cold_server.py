"""The latency of a server from its first request on, with torch.compile and with compile_in_background.

    python benchmarks/cold_server.py --plot docs/cold-server.png       # MiniLM on the CPU; the plot needs matplotlib
    python benchmarks/cold_server.py --freeze --clients 8
    python benchmarks/cold_server.py --device cuda --models 4 --seconds 5 --sides compile_in_background

Each side has a new process and an empty Inductor cache. Requests of changing lengths come at a fixed rate, whether
or not the earlier ones have been answered, and a request's latency counts from when it was due. The eager figures are
taken in the same process, before anything is compiled. It needs transformers. The weights are random.
"""

import argparse
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import torchfix_fx

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
BATCH, LENGTHS = 2, (24, 16, 40, 32)
SECONDS_APART, COMPILED_IN_A_ROW = 0.1, 40
# Each with its value of TORCHFIX_FX_DISABLE.
SIDES = {"torch.compile": "1", "compile_in_background": "0"}


def embed(model, tokens):
    return model(tokens).last_hidden_state, torch.compiler.is_dynamo_compiling()


def serve(options):
    from transformers import BertConfig, BertModel

    def answer(function, number, due):
        length = LENGTHS[number // len(models) % len(LENGTHS)]
        tokens = torch.ones(BATCH, length, dtype=torch.long, device=options.device)
        try:
            with torch.no_grad():
                states, was_compiled = function(models[number % len(models)], tokens)
            states.cpu()
            way = "compiled" if was_compiled else "eager"
        except RuntimeError:  # Stock torch refuses a call during another thread's compile.
            way = "failed"
        return {"due": due - began, "seconds": time.perf_counter() - due, "way": way}

    # Models of different depths, so that each needs a compile of its own.
    sizes = [MINILM | {"num_hidden_layers": 6 - number} for number in range(options.models)]
    models = [BertModel(BertConfig(**size)).eval().to(options.device) for size in sizes]
    at_once = max(options.clients, options.models)
    compile_it = torch.compile if options.side == "torch.compile" else torchfix_fx.compile_in_background
    compiled = compile_it(embed)
    with ThreadPoolExecutor(at_once) as pool:
        began = time.perf_counter()
        list(pool.map(lambda number: answer(embed, number, began), range(4 * at_once)))
        eager = [pool.submit(answer, embed, number, time.perf_counter()).result() for number in range(40)]
        if options.freeze:
            gc.freeze()
        began, requests = time.perf_counter(), []
        for turn in itertools.count():
            due = began + turn * SECONDS_APART * options.clients
            time.sleep(max(0, due - time.perf_counter()))
            requests += [pool.submit(answer, compiled, len(requests) + each, due) for each in range(at_once)]
            latest = [each.result()["way"] for each in requests if each.done()][-COMPILED_IN_A_ROW:]
            if due - began > options.seconds or latest.count("compiled") == COMPILED_IN_A_ROW:
                break
    median = statistics.median(each["seconds"] for each in eager)
    print(json.dumps({"eager": median, "at_once": at_once, "requests": [each.result() for each in requests]}))


def measure(side):
    with tempfile.TemporaryDirectory() as cache:
        variables = {
            "TORCHINDUCTOR_CACHE_DIR": cache,
            "TORCHFIX_FX_DISABLE": SIDES[side],
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, *sys.argv, "--side", side]
        return json.loads(subprocess.check_output(command, env=os.environ | variables).splitlines()[-1])


def row(side, result):
    """All is compiled once the first request of each length, and the last that didn't run compiled, have ended."""
    eager, requests = result["eager"], result["requests"]
    uncompiled = [each for each in requests if each["way"] != "compiled"]
    first_ones = requests[: result["at_once"] * len(LENGTHS)]
    compiled_at = max(each["due"] + each["seconds"] for each in first_ones + uncompiled)
    failed = sum(each["way"] == "failed" for each in requests)
    cold = sorted(each["seconds"] for each in requests if each["due"] <= compiled_at)
    first = max(each["seconds"] for each in requests[: result["at_once"]])
    worst = max(each["seconds"] for each in requests)
    cells = (eager, first, first / eager, cold[int(len(cold) * 0.99)] / eager, worst, compiled_at)
    return f"| {side} | {' | '.join(f'{cell:.3g}' for cell in cells)} | {failed} |"


def plot(results, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 3.5), layout="constrained")
    for side, result in results.items():
        axes.plot(
            *([each[key] for each in result["requests"]] for key in ("due", "seconds")), ".", ms=3, label=side
        )
    axes.set(xlabel="seconds since the first request", ylabel="latency in seconds", yscale="log")
    axes.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--clients", type=int, default=1, help="so many requests come at once, at the same mean rate"
    )
    parser.add_argument("--models", type=int, default=1, help="each has a thread, and a request every 100 ms")
    parser.add_argument("--freeze", action="store_true", help="call gc.freeze() before the first request")
    parser.add_argument("--seconds", type=float, default=400, help="send no request later than this")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        return serve(options)
    results = {side: measure(side) for side in options.sides}
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}\n")
    print(
        "| side | eager s | first s | first over eager | p99 over eager | worst s | all compiled after s | failed |"
    )
    print("|---" * 8 + "|", *(row(side, result) for side, result in results.items()), sep="\n")
    return plot(results, options.plot) if options.plot else None


if __name__ == "__main__":
    main()
