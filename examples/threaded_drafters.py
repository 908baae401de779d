"""Three threads each train a small drafter on a shared target model's features, with compiled flex_attention.

This is plain torch: it never imports torchfix_fx. It finishes because the package is installed, and
fails with TORCHFIX_FX_DISABLE=1. It uses the GPUs if there are any.
"""

import copy
import os
import sys
import threading
import time

import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

DRAFTERS, WIDTH, HEADS, STEPS = 3, 64, 2, 40
LENGTHS = (128, 256)
GPUS = torch.cuda.device_count()


def causal(score, batch, head, query, key):
    return torch.where(query >= key, score, -float("inf"))


def attend(q):
    return flex_attention(q, q, q, score_mod=causal), torch.compiler.is_dynamo_compiling()


def hidden_layers(target):
    """The target without its last layer, cut with FX as feature extractors do it."""
    traced = torch.fx.symbolic_trace(target)
    *_, last, output = traced.graph.nodes
    output.args = last.args
    traced.graph.erase_node(last)
    traced.recompile()
    return traced


def train(index, target, losses):
    device = f"cuda:{index % GPUS}" if GPUS else "cpu"
    target = copy.deepcopy(target).to(device)
    project, head = nn.Linear(WIDTH, WIDTH).to(device), nn.Linear(WIDTH, WIDTH).to(device)
    project.requires_grad_(bool(GPUS))  # flex_attention has no backward on the CPU.
    optimizer = torch.optim.SGD([*project.parameters(), *head.parameters()], lr=0.5)
    attention = torch.compile(attend, dynamic=False, backend="inductor" if GPUS else "aot_eager")
    for step in range(STEPS):
        x = torch.randn(1, LENGTHS[(step + index) % len(LENGTHS)], WIDTH, device=device)
        with torch.no_grad():
            features, goal = hidden_layers(target)(x), target(x)
        q = project(features).unflatten(-1, (HEADS, -1)).transpose(1, 2).contiguous()
        out, ran_compiled = attention(q)
        if not ran_compiled:
            raise RuntimeError("flex_attention ran uncompiled")
        torch.testing.assert_close(
            out, scaled_dot_product_attention(q, q, q, is_causal=True), atol=1e-2, rtol=1e-2
        )
        loss = (head(out.transpose(1, 2).flatten(2)) - goal).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses[index].append(loss.item())


def main():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH)) for _ in range(24)]
    target, losses = nn.Sequential(*blocks, nn.Linear(WIDTH, WIDTH)), [[] for _ in range(DRAFTERS)]
    threads = [
        threading.Thread(target=train, args=(i, target, losses), name=f"drafter-{i}", daemon=True)
        for i in range(DRAFTERS)
    ]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + 240
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    for index, history in enumerate(losses):
        progress = f", loss {history[0]:.4f} -> {history[-1]:.4f}" if history else ""
        print(f"drafter {index}: {len(history)} of {STEPS} steps{progress}", flush=True)
    finished = all(len(history) == STEPS for history in losses)
    print(f"ok on torch {torch.__version__}" if finished else "FAILED", flush=True)
    if any(thread.is_alive() for thread in threads):
        os._exit(1)  # A deadlocked thread would hold up a normal exit.
    sys.exit(not finished)


if __name__ == "__main__":
    main()
