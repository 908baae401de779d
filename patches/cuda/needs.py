"""What a graph's code uses that matters to a capture, learnt by watching it run once."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Code = Callable[[Any], Any]
SEED_RANGE = (-(2**63), 2**63 - 1)


class Observer(TorchDispatchMode):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})


class Needs:
    def __init__(self) -> None:
        self.known = self.cudnn = False
        self.seed_counts: list[int] = []  # Of each draw of seeds for Inductor's own kernels.
        self.generator = False  # Some other operator draws, as attention with dropout does.

    def learn(self, code: Code, inputs: Any, device: int) -> Any:
        generator, seed_counts = torch.cuda._get_generator(torch.device("cuda", device)), list[int]()

        def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            offset = generator.get_offset()
            result = func(*args, **kwargs)
            self.cudnn |= "convolution" in func.__name__ or "cudnn" in func.__name__
            if _draws_seeds(func, args, kwargs):
                seed_counts.append(result.numel())
            elif generator.get_offset() != offset:  # That alone won't do, since other threads move it too.
                self.generator |= _may_draw(func, args, kwargs)
            return result

        with Observer(run):
            outputs = code(inputs)
        self.seed_counts, self.known = seed_counts, True
        return outputs


class Seeds:
    """One thread's seeds for one graph. They are drawn before each run, so the graph needs no generator."""

    def __init__(self, counts: list[int], device: int) -> None:
        with torch.inference_mode(False):
            self.buffers = [torch.empty(count, dtype=torch.int64, device=device) for count in counts]

    def draw(self) -> None:
        for buffer in self.buffers:
            torch.randint(*SEED_RANGE, buffer.shape, out=buffer)

    def supply_to(self, code: Code, inputs: Any) -> Any:
        buffers = iter(self.buffers)

        def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if _draws_seeds(func, args, kwargs):
                return kwargs["out"].copy_(next(buffers))
            return func(*args, **kwargs)

        with Observer(run):
            return code(inputs)


def _draws_seeds(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return func is torch.ops.aten.randint.low_out and tuple(args[:2]) == SEED_RANGE and kwargs["out"].is_cuda


def _may_draw(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func.namespace not in ("aten", "inductor"):
        return True
    given = {**dict(zip((each.name for each in func._schema.arguments), args, strict=False)), **kwargs}
    has_dropout = any(each.name == "dropout_p" for each in func._schema.arguments)
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return is_random and (not has_dropout or bool(given.get("dropout_p")))
