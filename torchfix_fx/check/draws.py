"""Many ways to draw random numbers, for comparing a stream with what a lone program gets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import distributions, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, random_split

Draws = dict[str, Callable[[], Any]]


def on(device: str) -> Draws:
    ones, query = torch.ones(8, 8, device=device), torch.linspace(0, 1, 1024, device=device).view(1, 2, 8, 64)
    module = getattr(torch, device) if device != "cpu" else torch

    def checkpointed(use_reentrant: bool) -> Any:
        x = ones.clone().requires_grad_()
        y = checkpoint(lambda x: functional.dropout(x.sin()).pow(2), x, use_reentrant=use_reentrant)
        y.sum().backward()
        return torch.cat([y, x.grad])

    def replayed() -> Any:
        state, first = module.get_rng_state(), torch.rand(3, device=device)
        module.set_rng_state(state)
        with torch.random.fork_rng(devices=[] if device == "cpu" else [0]):
            torch.manual_seed(module.initial_seed() + 1)
            forked = torch.rand(3, device=device)
        return torch.cat([first, forked, torch.rand(3, device=device)])

    return {
        "factories": lambda: torch.cat(
            [make(40, device=device) for make in (torch.rand, torch.randn, torch.randperm)]
        ),
        "like": lambda: torch.randn_like(ones) + torch.randint_like(ones, 100),
        "in place": lambda: (
            ones.clone().exponential_() + ones.clone().bernoulli_(0.5) + ones.clone().cauchy_()
        ),
        "multinomial": lambda: torch.multinomial(ones, 3),
        "init": lambda: nn.init.trunc_normal_(ones.clone()) + nn.Linear(8, 8, device=device).weight,
        "dropout": lambda: functional.dropout(ones) + functional.alpha_dropout(ones, training=True),
        "attention": lambda: functional.scaled_dot_product_attention(query, query, query, dropout_p=0.5),
        "half attention": lambda: functional.scaled_dot_product_attention(
            *[query.bfloat16()] * 3, dropout_p=0.5
        ),
        "distributions": lambda: (
            distributions.Beta(ones, ones).sample() + distributions.Poisson(ones).sample()
        ),
        "vmap": lambda: torch.vmap(functional.dropout, randomness="different")(ones),
        "loader": lambda: next(iter(DataLoader(range(32), batch_size=32, shuffle=True))),
        "split": lambda: torch.tensor(random_split(range(32), [16, 16])[0].indices),
        "explicit generator": lambda: torch.rand(
            3, device=device, generator=torch.Generator(device).manual_seed(5)
        ),
        "checkpoint": lambda: checkpointed(use_reentrant=False),
        "reentrant checkpoint": lambda: checkpointed(use_reentrant=True),
        "states": replayed,
    }


def run(draws: Draws, between: Callable[[], object] = bool) -> dict[str, Any]:
    results = {}
    for name, draw in draws.items():
        between()
        results[name] = draw().detach().tolist()
    return results
