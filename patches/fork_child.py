"""Lets a process forked during another thread's compile, such as a DataLoader worker, compile.

Symptom: the child hangs in its first compile.
Cause: it inherits the compile lock, and the locks of modules being imported, but not their holder.
Upstream: no report known.
Remove: when torch resets the lock after a fork.
"""

import sys
import threading

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.functions import module_namespaces
from torchfix_fx.patch import Patch, Target

DYNAMO = "torch._dynamo.convert_frame"


def _forget_orphaned_imports() -> None:
    """A compile imports as it goes. The child has to import those modules afresh."""
    module_locks = sys.modules["importlib._bootstrap"]._module_locks
    importing_here = {id(frame.f_globals) for frame in threads.stack(sys._getframe())}
    for name, reference in list(module_locks.items()):
        if getattr(reference(), "owner", None) not in (None, threading.get_ident()):
            del module_locks[name]
    for name, namespace in module_namespaces():
        if getattr(namespace.get("__spec__"), "_initializing", False) and id(namespace) not in importing_here:
            del sys.modules[name]


def apply(edits: Edits) -> None:
    dynamo = sys.modules[DYNAMO]

    def recover() -> None:
        if threads.holder_of(dynamo.compile_lock) not in (0, threading.get_ident()):
            threads.free_if_orphaned(dynamo.compile_lock)
            _forget_orphaned_imports()

    edits.append(threads.after_fork, recover)


PATCH = Patch("fork-child", [Target(f"{DYNAMO}:compile_lock._at_fork_reinit")], apply)
