"""A one-thread trainer on a GPU, stock beside patched, alone and beside an idle thread.

Losses, kernels and graph replays have to be equal. Peak memory has to equal that of one of the two stock runs, since
DDP's varies on stock torch too. It exits 1 otherwise. Step times are printed, and the two stock runs show their noise.
All runs share one compile cache, so that autotuning chooses once.
"""

import fcntl
import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STYLES = ("plain", "reduce-overhead", "checkpointed", "DDP")
EQUAL = ("losses", "kernels", "replays")
# Whether the package is on, and whether there is an idle thread.
SIDES = {
    "stock": (False, False),
    "patched": (True, False),
    "stock, idle": (False, True),
    "patched, idle": (True, True),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 256))

    def forward(self, x):
        return (self.layers(x) - x).square().mean()


def measure(style):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model, x = Model().cuda(), torch.randn(64, 256, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    wrapped = nn.parallel.DistributedDataParallel(model) if style == "DDP" else model
    compiled = torch.compile(wrapped, mode=style if style == "reduce-overhead" else None)

    def step():
        optimizer.zero_grad()
        loss = checkpoint(compiled, x, use_reentrant=False) if style == "checkpointed" else compiled(x)
        loss.backward()
        optimizer.step()
        return loss.item().hex()

    def seconds_per_step():
        began = time.perf_counter()
        for _ in range(20):
            step()
        return (time.perf_counter() - began) / 20

    losses = [step() for _ in range(10)]
    gc.collect()  # Or the peak would hang on when the last trainer was collected.
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile() as profile:
        losses += [step() for _ in range(10)]
    events, peak = profile.events(), torch.cuda.max_memory_allocated()
    with open(__file__) as turn:  # The sides run at once, but are timed one at a time.
        fcntl.flock(turn, fcntl.LOCK_EX)
        seconds = min(seconds_per_step() for _ in range(40))
    return {
        "losses": losses,
        "kernels": Counter(each.name for each in events if each.device_type.name == "CUDA"),
        "replays": sum(each.name == "cudaGraphLaunch" for each in events),
        "peak bytes": peak,
        "seconds": seconds,
    }


def train(idle):
    if idle:
        threading.Thread(target=threading.Event().wait, args=(3600,), daemon=True).start()
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    print(json.dumps({style: measure(style) for style in STYLES}))
    torch.distributed.destroy_process_group()


def run(patched, idle, cache):
    env = {**os.environ, "TORCHFIX_FX_DISABLE": str(int(not patched)), "TORCHINDUCTOR_CACHE_DIR": cache}
    env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Its pool would start threads.
    command = [sys.executable, __file__, "idle" if idle else "alone"]
    return json.loads(subprocess.check_output(command, env=env, timeout=400).splitlines()[-1])


def main():
    if not torch.cuda.is_available():
        sys.exit("no GPU")
    if "torchfix_fx" not in sys.modules:
        sys.exit("the package is not installed for this Python, so both sides would be stock")
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(len(SIDES)) as pool:
        run(False, False, cache)
        results = dict(zip(SIDES, pool.map(lambda how: run(*how, cache), SIDES.values()), strict=True))
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}\n")
    print(
        "| trainer | kernels | replays | peak bytes |",
        " | ".join(f"{side} µs" for side in SIDES),
        "| differences |",
    )
    print("|---" * (len(SIDES) + 5) + "|")
    is_clean = True
    for style in STYLES:
        stock, sides = results["stock"][style], {side: results[side][style] for side in SIDES}
        found = [
            f"{side}: {field}" for side in SIDES for field in EQUAL if sides[side][field] != stock[field]
        ]
        stock_peaks = {sides[side]["peak bytes"] for side in ("stock", "stock, idle")}
        found += [f"{side}: peak bytes" for side in SIDES if sides[side]["peak bytes"] not in stock_peaks]
        times = " | ".join(f"{each['seconds'] * 1e6:.0f}" for each in sides.values())
        kernels = sum(stock["kernels"].values())
        peaks = " or ".join(dict.fromkeys(str(each["peak bytes"]) for each in sides.values()))
        counts = f"{kernels} | {stock['replays']} | {peaks}"
        print(f"| {style} | {counts} | {times} | {'; '.join(found) or 'none'} |")
        is_clean &= kernels > 0 and not found
    sys.exit(not is_clean)


if __name__ == "__main__":
    train(sys.argv[1] == "idle") if sys.argv[1:] else main()
