"""Watches the `with` blocks of eager code that silently change what another thread's block does."""

from __future__ import annotations

from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation.shared_managers import OwnSetting
from torchfix_fx.native import thread_id
from torchfix_fx.patches.autograd import shared_autocast
from torchfix_fx.recording import activities, journal, places
from torchfix_fx.recording.activities import Activity


def _watch_autocast(edits: Edits) -> None:
    def report(manager: object, _: object) -> None:
        if id(manager) not in shared_autocast.precision.saved:  # Or the patch is about to put it right.
            message = "left an autocast block with the precision of another thread that shares the object"
            journal.add(journal.finding("shared-autocast-object", message, places.here()))

    precision = OwnSetting(shared_autocast.read_precision, report)

    @edits.surround(torch.autocast.__enter__)
    def save(self: object) -> AroundHook:
        precision.save(self)
        yield

    @edits.surround(torch.autocast.__exit__)
    def compare(self: object) -> AroundHook:
        yield
        precision.restore(self)


def _watch_sparse_checks(edits: Edits) -> None:
    checks, checking = torch.sparse.check_sparse_tensor_invariants, dict[int, Activity]()

    @edits.surround(checks.__enter__)
    def begin(self: Any) -> AroundHook:
        yield
        others = [each for each in checking.copy().values() if each.thread != thread_id()]
        if self.state:
            checking[id(self)] = Activity("sparse-checks-off", "checking sparse tensors", places.here())
        elif others:
            activities.note_overlap("sparse-checks-off", "turned the sparse checks off", others[0])

    @edits.surround(checks.__exit__)
    def end(self: object) -> AroundHook:
        checking.pop(id(self), None)
        yield


def apply(edits: Edits) -> None:
    _watch_autocast(edits)
    _watch_sparse_checks(edits)


TARGETS = [
    Target("torch:autocast.__enter__"),
    Target("torch.sparse:check_sparse_tensor_invariants.__enter__"),
]
