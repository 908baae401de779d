"""Refuses to start a profile while another thread has one open.

Symptom: a segfault when a profile's results are read, or an error that the profiler isn't running.
Cause: Kineto has one session for the process, and a second profile cancels the first.
Upstream: no crash in torch 2.16, though the first session is still cancelled.
Remove: when torch refuses a second profile by itself, or can run two at once.

It is opt-in because a program that never reads the cancelled profile runs on stock torch.
"""

import weakref

import torch

from torchfix_fx.editing import AroundHook, Edits, Failed, Target, for_the_program
from torchfix_fx.native import mutex, thread_id

EFFECTS = ["Raises a RuntimeError at the start of a profile while another thread has one open."]


def _refuse() -> None:
    raise RuntimeError("another thread has a profile open, and torch can run only one at a time")


def apply(edits: Edits) -> None:
    open_on = weakref.WeakKeyDictionary[object, int]()

    def begin(self: object) -> AroundHook:
        if not getattr(self, "enabled", True):
            return None
        with mutex:
            if any(thread != thread_id() for thread in open_on.values()):
                for_the_program(_refuse)
            open_on[self] = thread_id()
        try:
            yield
        except Failed:
            with mutex:
                open_on.pop(self, None)

    def end(self: object) -> AroundHook:
        try:
            yield
        finally:
            with mutex:
                open_on.pop(self, None)

    # One with a schedule counts as open between its cycles too, so that no later step is refused.
    scheduled, plain = torch.profiler.profile, torch.autograd.profiler.profile
    for first, last in ((scheduled.start, scheduled.stop), (plain.__enter__, plain.__exit__)):
        edits.surround(first)(begin)
        edits.surround(last)(end)


TARGETS = [
    Target("torch.profiler:profile.start", "self"),
    Target("torch.profiler:profile.stop", "self"),
    Target("torch.autograd.profiler:profile.__enter__", "self"),
    Target("torch.autograd.profiler:profile.__exit__", "self, exc_type, exc_val, exc_tb"),
]
