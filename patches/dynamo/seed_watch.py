"""The first half of unseeded-streams: notes whether the program seeds torch's streams, or reads their state.

Symptom: none on stock torch. Without this, unseeded-streams couldn't tell which streams it must leave alone.
Cause: a generator doesn't tell whether the program has seeded it.
Upstream: not a fault of torch.
Remove: with unseeded-streams.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import blocks

EFFECTS = ["Queues one call for when CUDA starts, which reads its generators' seeds. It outlasts revert()."]
# The key of a block in which such calls aren't the program's.
COMPILERS_OWN = "the compiler has saved the streams"
# With any of these, a program can repeat a stream without changing its seed.
CALLS = {
    "cpu": ("torch.random", "get_rng_state", "initial_seed", "manual_seed"),
    "cuda": ("torch.cuda.random", "get_rng_state", "initial_seed", "manual_seed", "manual_seed_all"),
}

# These two are filled by own-streams.
has_own_stream: list[Callable[[], bool]] = []
around_compiles: list[Callable[[], AbstractContextManager[object] | None]] = []
_born_with: dict[str, list[int]] = {}
_used: set[str] = set()


def _seeds(device_type: str) -> list[int]:
    generators = torch.cuda.default_generators if device_type == "cuda" else [torch.default_generator]
    return [generator.initial_seed() for generator in generators]


def is_on_the_shared_stream() -> bool:
    return not any(test() for test in has_own_stream)


def is_untouched(device_type: str) -> bool:
    return device_type not in _used and _born_with.get(device_type) == _seeds(device_type)


def _note_birth(device_type: str) -> None:
    _born_with[device_type] = _seeds(device_type)


def _watch(edits: Edits, device_type: str, module: str, *names: str) -> None:
    def note_use() -> AroundHook:
        if not blocks.own(COMPILERS_OWN) and is_on_the_shared_stream():
            _used.add(device_type)
        yield

    for name in names:
        edits.surround(getattr(sys.modules[module], name))(note_use)


def apply(edits: Edits) -> None:
    # Any later, the program may have seeded them. Then they count as seeded.
    if getattr(sys.modules["torch"].__spec__, "_initializing", False):
        _note_birth("cpu")
        torch.cuda._queued_calls.insert(0, (lambda: _note_birth("cuda"), []))  # Seeding is queued after it.
    _watch(edits, "cpu", *CALLS["cpu"])
    if torch.backends.cuda.is_built():
        _watch(edits, "cuda", *CALLS["cuda"])


TARGETS = [
    Target("torch.cuda:_queued_calls"),
    Target("torch:default_generator.initial_seed"),
    *(Target(f"{module}:{name}") for module, *names in CALLS.values() for name in names),
]
