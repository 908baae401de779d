"""The first half of unseeded-streams: notes the seeds that torch's generators were born with.

Symptom: none on stock torch.
Cause: a generator doesn't tell whether the program has seeded it.
Upstream: not a fault of torch.
Remove: with unseeded-streams.
"""

import sys

import torch

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits

EFFECTS = ["Queues one call for when CUDA starts, which reads the seeds of its generators."]

_born_with: dict[str, list[int]] = {}


def _seeds(device_type: str) -> list[int]:
    generators = torch.cuda.default_generators if device_type == "cuda" else [torch.default_generator]
    return [generator.initial_seed() for generator in generators]


def is_unseeded(device_type: str) -> bool:
    return _born_with.get(device_type) == _seeds(device_type)


def _note(device_type: str) -> None:
    _born_with[device_type] = _seeds(device_type)


def apply(edits: Edits) -> None:
    # Any later, the program may have seeded them. Then they count as seeded.
    if getattr(sys.modules["torch"].__spec__, "_initializing", False):
        _note("cpu")
        torch.cuda._queued_calls.insert(0, (lambda: _note("cuda"), []))  # Seeding is queued after it.


TARGETS = [Target("torch.cuda:_queued_calls"), Target("torch:default_generator.initial_seed")]
