"""Lets a process forked during another thread's compile, such as a DataLoader worker, compile.

Symptom: the child hangs in its first compile.
Cause: it inherits the compile lock, the locks of modules being imported and, before Python 3.12, those
    of cached properties, but not their holder. It also inherits Inductor's thread pool, but not its threads.
Upstream: no report known.
Remove: when torch frees its compile lock in a forked child.
"""

import functools
import gc
import sys

from torchfix_fx import hook
from torchfix_fx.editing import Edits, Target, faults
from torchfix_fx.isolation import compiling_threads, forks, threads
from torchfix_fx.native import RLock, thread_id

EFFECTS = [
    "In a child forked while Dynamo is at work, frees its lock and the locks of functools.cached_property.",
    "In such a child, drops from sys.modules what a lost thread had half imported.",
    "In any forked child, has Inductor make a new thread pool for building kernels.",
]


def _forget_orphaned_imports() -> None:
    """A compile imports as it goes. The child has to import those modules afresh."""
    module_locks = sys.modules["importlib._bootstrap"]._module_locks
    for name, reference in list(module_locks.items()):
        if getattr(reference(), "owner", None) not in (None, thread_id()):
            del module_locks[name]
            if hook.is_imported(name):
                _finish_importing(name)
            else:
                sys.modules.pop(name, None)


def _finish_importing(name: str) -> None:
    """The module has run, but importlib had yet to mark it as done, and to make it an attribute of its parent."""
    module, (parent, _, attribute) = sys.modules[name], name.rpartition(".")
    getattr(getattr(module, "__spec__", None), "__dict__", {}).pop("_initializing", None)
    if parent in sys.modules:
        vars(sys.modules[parent]).setdefault(attribute, module)


def _free_cached_properties() -> None:
    """gc.get_objects() would write to every object, and so have the child copy the parent's whole heap."""
    for found in gc.get_referrers(functools.cached_property):
        if type(found) is functools.cached_property and type(lock := vars(found).get("lock")) is RLock:
            forks.free_if_orphaned(lock)


def _recover() -> None:
    lock = threads.compile_lock()
    holders = {
        threads.compile_lock_holder(),
        *(claim.thread for claim in compiling_threads.dynamo_lock.holders()),
    }
    # Under gevent the lock belongs to a greenlet, and those all come along.
    if type(lock) is not RLock:
        return
    forks.free_if_orphaned(lock)  # It shows no holder while it is changing hands.
    if holders - {0, thread_id()}:
        _forget_orphaned_imports()
        if sys.version_info < (3, 12):
            _free_cached_properties()


def _forget_inductors_pool() -> None:
    """The child has none of its threads, but the pool takes them for idle, and so would never run a job."""
    if compiler := getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None):
        getattr(compiler.pool, "cache_clear", faults.nothing)()


def apply(edits: Edits) -> None:
    edits.register(forks.after_fork, _recover, first=True)  # Before the lost threads' holds are ended.
    edits.register(forks.after_fork, _forget_inductors_pool)


TARGETS = [Target("torch._dynamo.convert_frame:compile_lock._is_owned")]
