"""Lets a thread import Dynamo and Inductor after the main thread has returned.

Symptom: "can't register atexit after shutdown", from a worker's first compile.
Cause: a compile imports concurrent.futures.process, which asks to be told when the main thread returns. Once that has
    happened, Python refuses.
Upstream: no report known.
Remove: when Inductor imports that module only to start a pool.

During those imports, this patch calls the module's exit function at once in place of registering it. That leaves the
module as it would be if it had been imported before the main thread returned.
"""

import threading
from collections.abc import Callable
from typing import Any

from torchfix_fx.editing import Edits, Target
from torchfix_fx.patches.process import import_order


def apply(edits: Edits) -> None:
    module: Any = threading
    stock_register = module._register_atexit

    @edits.replace(module, "_register_atexit")
    def register(func: Callable[..., object], *args: object, **kwargs: object) -> None:
        try:
            stock_register(func, *args, **kwargs)
        except RuntimeError:
            if not (module._SHUTTING_DOWN and import_order.is_importing_here()):
                raise
            func(*args, **kwargs)


TARGETS = [Target("threading:_register_atexit"), Target("threading:_SHUTTING_DOWN")]
