"""Registers Inductor's patterns once, however many threads call it directly.

Symptom: "Duplicate pattern" and the like, when threads hand their first graphs to Inductor together.
Cause: each pass registers its patterns in a function, lazy_init, whose result is cached but which takes no lock.
    Under torch.compile, Dynamo's compile lock keeps threads apart. A direct call of Inductor has no such lock.
Upstream: no report known.
Remove: when Inductor runs each lazy_init under a lock.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation import lock_order
from torchfix_fx.isolation.locks import Lock

MODULE = "torch._inductor.pattern_matcher"
EFFECTS = [
    "Puts a lock around the lazy_init function of each of Inductor's passes. Those locks outlast revert()."
]


def apply(edits: Edits) -> None:
    matcher, lock = sys.modules[MODULE], Lock(lock_order.PATTERNS)
    stock_decorator = matcher.init_once_fakemode

    @edits.replace(matcher, "init_once_fakemode")
    def init_once_fakemode(fn: Callable[..., object]) -> Callable[..., object]:
        cached = stock_decorator(fn)

        @functools.wraps(cached)
        def lazy_init(*args: Any, **kwargs: Any) -> object:
            with lock.hold(patch=edits.patch):
                return cached(*args, **kwargs)

        vars(lazy_init).update(cache_clear=cached.cache_clear, cache_info=cached.cache_info)
        return lazy_init


TARGETS = [Target(f"{MODULE}:init_once_fakemode", "fn")]
