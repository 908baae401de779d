"""Lets a process forked during another thread's compile, such as a DataLoader worker, compile.

Symptom: the child hangs in its first compile.
Cause: it inherits the compile lock, the locks of modules being imported and, before Python 3.12, those
    of cached properties, but not their holder.
Upstream: no report known.
Remove: when torch resets the lock after a fork.
"""

import functools
import gc
import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.functions import module_namespaces
from torchfix_fx.hook import RLock, thread_id
from torchfix_fx.isolation import forks, frames, waits

EFFECTS = [
    "In a child forked during a compile, frees Dynamo's lock and the locks of functools.cached_property.",
    "In such a child, drops from sys.modules what a lost thread had half imported.",
]


def _forget_orphaned_imports() -> None:
    """A compile imports as it goes. The child has to import those modules afresh."""
    module_locks = sys.modules["importlib._bootstrap"]._module_locks
    importing_here = {id(frame.f_globals) for frame in frames.callers()}
    for name, reference in list(module_locks.items()):
        if getattr(reference(), "owner", None) not in (None, thread_id()):
            del module_locks[name]
    for name, namespace in module_namespaces():
        if getattr(namespace.get("__spec__"), "_initializing", False) and id(namespace) not in importing_here:
            del sys.modules[name]


def _free_cached_properties() -> None:
    for found in gc.get_objects():
        if type(found) is functools.cached_property and type(lock := vars(found).get("lock")) is RLock:
            forks.free_if_orphaned(lock)


def _recover() -> None:
    lock = waits.CompileLock()
    # Under gevent the lock belongs to a greenlet, and those all come along.
    if type(lock.raw) is RLock and lock.holder() not in (0, thread_id()):
        forks.free_if_orphaned(lock.raw)
        _forget_orphaned_imports()
        if sys.version_info < (3, 12):
            _free_cached_properties()


def apply(edits: Edits) -> None:
    edits.register(forks.after_fork, _recover)


TARGETS = [Target("torch._dynamo.convert_frame:compile_lock._is_owned")]
