"""The functions that get dispatchers: which, held where, called inside what, and captured how."""

import math
from math import ceil, floor

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint


@torch.fx.wrap
def plus(a, b=1):
    return a + b


@torch.fx.wrap
def minus(a, b=1):
    return a - b


# Two of each kind, since mistaking one for the other gives wrong values. Each has its arguments.
PAIRS = {"math": (floor, ceil, (2.5,)), "builtin": (max, min, (2, 3)), "wrapped": (plus, minus, (4,))}
BY_NAME = {
    floor: lambda: floor(2.5) + math.floor(1.5),
    ceil: lambda: ceil(2.5) + math.ceil(1.5),
    max: lambda: max(2, 3),
    min: lambda: min(2, 3),
    plus: lambda: plus(4),
    minus: lambda: minus(4),
}


class Layer(torch.nn.Module):
    def __init__(self, function, arguments, held):
        super().__init__()
        self.held, self.arguments = held, arguments
        self.attribute, self.listed = function, [function]
        self.by_name, self.closure = BY_NAME[function], lambda: function(*arguments)

    def factor(self):
        if self.held == "global":
            return self.by_name()
        if self.held == "closure":
            return self.closure()
        return (self.attribute if self.held == "attribute" else self.listed[0])(*self.arguments)

    def scale(self, x):
        return x * self.factor()

    def forward(self, x):
        return self.scale(x)


class InCond(Layer):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.scale(x), lambda x: x.cos(), (x,))


class InRegion(Layer):
    @getattr(torch.compiler, "nested_compile_region", lambda function: function)
    def forward(self, x):
        return self.scale(x)


class InCheckpoint(Layer):
    def forward(self, x):
        return checkpoint(self.scale, x, use_reentrant=False)


class InScoreMod(Layer):
    def forward(self, x):
        return flex_attention(x, x, x, score_mod=lambda score, b, h, i, j: self.scale(score))


CAPTURES = {
    "compiled": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "exported": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strictly": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("inside", [Layer, InCond, InRegion, InCheckpoint, InScoreMod])
@pytest.mark.parametrize("held", ["global", "attribute", "list", "closure"])
@pytest.mark.parametrize("pair", PAIRS)
def test_function(pair, held, inside, capture, record_property):
    torch._dynamo.reset()
    *functions, arguments = PAIRS[pair]
    model = torch.nn.Sequential(*(inside(function, arguments, held) for function in functions))
    x = torch.linspace(0, 1, 64).view(1, 1, 4, 16)
    torch.testing.assert_close(CAPTURES[capture](model, x)(x), model(x))
    record_property("observed", model(x).sum().item())
