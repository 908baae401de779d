from contextlib import contextmanager
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from torchfix_fx.isolation import switches


@given(st.permutations([0, 0, 1, 1, 2, 2]))
def test_blocks_that_cross_in_any_order_restore_the_start(on, order):
    """A thread's first turn begins its block, and its second ends it."""

    @contextmanager
    def switch():
        before, state.is_on = state.is_on, True
        yield
        state.is_on = before

    state, nested, blocks = SimpleNamespace(is_on=False), switches.nested(switch), {}
    for thread in order:
        if thread in blocks:
            on(thread, blocks.pop(thread).__exit__, None, None, None)
        else:
            blocks[thread] = nested()
            on(thread, blocks[thread].__enter__)
        assert state.is_on == bool(blocks)
