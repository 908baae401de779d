"""What a random operator costs before the first `random_stream()`, and afterwards, outside a block and inside one."""

import timeit
from contextlib import nullcontext

import torch

import torchfix_fx


def microseconds(call, block):
    with block:
        return min(timeit.repeat(call, number=2000, repeat=15)) / 2000 * 1e6


def main():
    calls = {}
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        x = torch.ones(8, device=device)
        calls[f"{device} rand"] = lambda device=device: torch.rand(8, device=device)
        calls[f"{device} dropout"] = lambda x=x: torch.nn.functional.dropout(x)
        calls[f"{device} add"] = lambda x=x: x + x
    before = {name: microseconds(call, nullcontext()) for name, call in calls.items()}
    print(f"torch {torch.__version__}, in µs: before, outside, inside")
    for name, call in calls.items():
        inside = microseconds(call, torchfix_fx.random_stream(0))
        print(f"{name:13} {before[name]:5.1f} {microseconds(call, nullcontext()):5.1f} {inside:5.1f}")


if __name__ == "__main__":
    main()
