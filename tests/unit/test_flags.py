"""A flag is its thread's own, in whatever order threads raise and lower it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import ModuleType

from hypothesis import given
from hypothesis import strategies as st

from torchfix_fx.editing.edits import Edits
from torchfix_fx.isolation import flags

THREADS, NAMES = 3, ("one", "other")
WRITES = st.tuples(st.integers(0, THREADS - 1), st.sampled_from(NAMES), st.sampled_from([True, False, None]))


@given(st.lists(WRITES, max_size=12))
def test_each_thread_reads_its_last_write(writes):
    def read():
        return {name: getattr(module, name) for name in NAMES}

    module, edits = ModuleType("with_flags"), Edits()
    expected = [dict.fromkeys(NAMES, False) for _ in range(THREADS)]
    vars(module).update(expected[0])
    with ExitStack() as stack:
        flags.per_thread(edits, module, *NAMES)
        stack.callback(edits.undo)
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(THREADS)]
        for index, name, value in writes:
            threads[index].submit(setattr, module, name, value).result(60)
            expected[index][name] = value
            assert [thread.submit(read).result(60) for thread in threads] == expected
