"""All the locks that the package takes or waits behind, in the order in which they are taken.

A thread that holds one of them takes only later ones. Three kinds:

- `locks.Lock`. It is fair, and a waiter can give up. Only this kind is held across the user's code. That code can
  nest them in any order, as with a backend that loads a model; a waiter that closes a cycle then gives up.
- torch's compile lock. Nobody can give up on it, so it is taken only where stock torch takes it.
- The last four, and those of the GPUs' generators. They are plain RLocks, held for short steps that wait for nothing.
  Dynamo compiles no frame under them, since that would take the compile lock out of order.

Imports can happen under any of the first two kinds, so IMPORTS, like Python's own module locks, has no place.
The scenarios and the stress test fail on any other violation.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torchfix_fx.editing import collector
from torchfix_fx.isolation import blocks, forks, threads
from torchfix_fx.native import RLock, mutex, overrides_lock

# Each name completes "the other thread is in ...".
IMPORTS = "an import"
ORDER = (
    SCHEDULER := "a pipeline's call with the same scheduler",
    CACHE_GETTER := "a cache getter",
    DEFAULT_DTYPE := "building a model in another dtype",
    TOKENIZER := "a call of the same tokenizer",
    BACKWARD := "a backward compile",
    DYNAMO := "a compile or a strict export",
    TORCH_COMPILE_LOCK := "a compile",
    NEW_CALLS := "a reset of Dynamo",
    PATTERNS := "registering Inductor's patterns",
    LOWERING := "Inductor's lowering",
    ONNX := "a translation to ONNX",
    TORCHSCRIPT := "TorchScript or an ONNX export",
    CUDA_RECORDING := "recording a CUDA graph",
    CUDA_CAPTURE := "capturing a CUDA graph, or a device-wide CUDA call",
    CUDA_GENERATOR := "a call that uses a GPU's default generator",
    GRAPH_CODE := "generating a graph's code",
    ENGINE := "applying patches",
    OVERRIDES := "replacing a function for one block",
    MUTEX := "the package's bookkeeping",
    COLLECTOR := "a call that keeps the garbage collector out",
)

engine_lock: Any = RLock()
cuda_generator_locks: dict[int, Any] = defaultdict(RLock)  # By device.
_PLAIN: dict[str, Any] = {
    ENGINE: engine_lock,
    OVERRIDES: overrides_lock,
    MUTEX: mutex,
    COLLECTOR: collector.lock,
}
forks.hold_across_forks(engine_lock)
# Nothing is checked unless something listens here.
on_violation: list[Callable[[str], object]] = []


def held_here() -> list[str]:
    plain = {TORCH_COMPILE_LOCK: threads.compile_lock(), **_PLAIN}
    ours = [name for name in ORDER if blocks.own(name)]
    ours += [CUDA_GENERATOR for lock in cuda_generator_locks.copy().values() if lock._is_owned()]
    return ours + [name for name, lock in plain.items() if lock._is_owned()]


def forbids_compiling(beside_other_compiles: bool) -> bool:
    """Whether this thread holds a lock that a compile may need, and under which none of the user's code runs."""
    plain = (*_PLAIN.values(), *cuda_generator_locks.copy().values())
    if any(lock._is_owned() for lock in plain) or blocks.own(NEW_CALLS):
        return True
    # Alone, Dynamo sees the frames that it would.
    return beside_other_compiles and bool(blocks.own(GRAPH_CODE))


def check(name: str) -> None:
    """This thread is about to take that lock."""
    if not on_violation or name in (held := held_here()):
        return
    later = {OVERRIDES, MUTEX} if name == IMPORTS else set(ORDER[ORDER.index(name) + 1 :])
    if name in (DYNAMO, TORCH_COMPILE_LOCK):
        later.remove(GRAPH_CODE)  # Only a thread that is alone gets here under that lock.
    for other in later.intersection(held):
        for listener in on_violation:
            listener(f"took the lock for {name} while holding that for {other}")
