"""Python's own thread primitives, taken at start-up, before gevent can swap them for versions that follow greenlets."""

import _thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ThreadLocal = _thread._local
RLock = _thread.RLock
allocate_lock = _thread.allocate_lock
start_thread = _thread.start_new_thread
thread_id = _thread.get_ident

# These guard the package's short bookkeeping. isolation/lock_order.py has the rules for them.
mutex: "Any" = RLock()
# Traces hold this one long enough for finalizers to run under it, and those may wait for a user of the mutex.
overrides_lock: "Any" = RLock()
