import gc
import math
import pickle
import weakref
from types import ModuleType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchfix_fx.isolation import stand_ins
from torchfix_fx.isolation.covering import Covering
from torchfix_fx.isolation.stand_ins import Cover


def original(*_):
    """The original."""
    return "original"


def answering(value):
    return lambda *_: value


def test_a_cover_is_for_its_thread(on):
    scope = {"f": original}
    with Cover(scope, "f", answering("mine")):
        assert (scope["f"](), on(0, lambda: scope["f"]())) == ("mine", "original")
        assert on(0, lambda: (scope["f"].__doc__, scope["f"] == original)) == ("The original.", True)
        stored = scope["f"]
    assert scope["f"] is original and stored() == "original"
    assert b"torchfix" not in pickle.dumps(stored) and pickle.loads(pickle.dumps(stored)) is original


def test_covering_a_builtin_in_one_module_leaves_the_others():
    first, second = {}, {"max": max}
    with Cover(first, "max", answering("covered")):
        assert (first["max"](1, 2), second["max"](1, 2), max(1, 2)) == ("covered", 2, 2)
    assert first == {}


def test_math_hands_other_threads_its_own_functions(on):
    sqrt = math.sqrt
    with Cover(vars(math), "sqrt", answering("covered")):
        assert math.sqrt(4) == "covered" and on(0, lambda: math.sqrt) is sqrt
    assert type(math) is ModuleType and math.sqrt is sqrt


def test_nothing_stays_alive():
    scope = {"f": answering(1), "g": answering(2)}
    references = [weakref.ref(each) for each in scope.values()]
    with Cover(scope, "f", scope["g"]):
        assert scope["f"]() == 2
    del scope
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_cleanup_that_an_interrupt_skips_is_finished():
    scope = {"f": original}
    with Cover(scope, "f", answering("outer")):
        with pytest.raises(KeyboardInterrupt), stand_ins.finishing_cleanup():
            Cover(scope, "f", answering("inner")).patch()
            raise KeyboardInterrupt
        assert scope["f"]() == "outer"
    assert scope["f"] is original


def test_crossed_save_and_restore_code_ends_with_the_original(on):
    class Owner:
        method = original

    def swap(value):
        saved, Covering(Owner).method = Covering(Owner).method, answering(value)
        return saved

    saved = [on(thread, swap, thread) for thread in (0, 1)]
    assert [on(thread, lambda: Owner().method()) for thread in range(3)] == [0, 1, "original"]
    for thread in (0, 1):
        on(thread, setattr, Covering(Owner), "method", saved[thread])
    assert vars(Owner)["method"] is original


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["f", "method"]), st.none() | st.integers(0, 9)))
)
def test_any_order_of_covers_and_undos(on, steps):
    """A step covers a slot on a thread, or else undoes one of that thread's covers."""

    class Owner:
        method = original

    scope, covers = {"f": original}, {}
    owners, calls = (
        {"f": scope, "method": Owner},
        {"f": lambda: scope["f"](), "method": lambda: Owner().method()},
    )
    for number, (thread, name, undo) in enumerate(steps):
        mine = covers.setdefault((thread, name), [])
        if undo is None:
            mine.append(on(thread, Cover, owners[name], name, answering(number)))
            on(thread, mine[-1].patch)
        elif mine:
            on(thread, mine.pop(undo % len(mine)).revert)
        for viewer in range(3):
            own = covers.get((viewer, name))
            assert on(viewer, calls[name]) == (own[-1].replacement() if own else "original")
    for (thread, _), mine in covers.items():
        for cover in mine:
            on(thread, cover.revert)
    assert scope["f"] is vars(Owner)["method"] is original
    assert not stand_ins.open_slots(scope) and not stand_ins.open_slots(Owner)
