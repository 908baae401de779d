import gc
import math
import pickle
import weakref
from types import ModuleType

from hypothesis import given
from hypothesis import strategies as st

from torchfix_fx.isolation.overrides import Overrides


def original(*_):
    """The original."""
    return "original"


def answering(value):
    return lambda *_: value


def overriding(owner, name, replacement, reach="nobody"):
    block = Overrides(reach=reach)
    block.put(owner, name, replacement)
    return block


def test_an_override_is_for_its_block(on):
    scope = {"f": original}
    with overriding(scope, "f", answering("mine")):
        assert (scope["f"](), on(0, lambda: scope["f"]())) == ("mine", "original")
        assert on(0, lambda: (scope["f"].__doc__, scope["f"] == original)) == ("The original.", True)
        stored = scope["f"]
    assert scope["f"] is original and stored() == "original"
    assert b"torchfix" not in pickle.dumps(stored) and pickle.loads(pickle.dumps(stored)) is original


def test_a_helper_gets_it(on):
    scope = {"f": original}
    with overriding(scope, "f", answering("mine"), reach="helpers"):
        assert on(0, lambda: scope["f"]()) == "mine"


def test_overriding_a_builtin_in_one_module_leaves_the_others():
    first, second = {}, {"max": max}
    with overriding(first, "max", answering("mine")):
        assert (first["max"](1, 2), second["max"](1, 2), max(1, 2)) == ("mine", 2, 2)
    assert first == {}


def test_math_hands_other_threads_its_own_functions(on):
    sqrt = math.sqrt
    with overriding(vars(math), "sqrt", answering("mine")):
        assert math.sqrt(4) == vars(math)["sqrt"](4) == "mine"
        assert on(0, lambda: math.sqrt) is on(0, lambda: vars(math)["sqrt"]) is sqrt
    assert type(math) is ModuleType and math.sqrt is sqrt


def test_nothing_stays_alive():
    scope = {"f": answering(1), "g": answering(2)}
    references = [weakref.ref(each) for each in scope.values()]
    with overriding(scope, "f", scope["g"]):
        assert scope["f"]() == 2
    del scope
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_what_a_program_assigns_meanwhile_is_the_original_for_the_next_override(on):
    scope = {"f": original}
    with overriding(scope, "f", answering("outer")):
        dispatcher, scope["f"] = scope["f"], answering("assigned")
        with overriding(scope, "f", answering("inner")):
            assert (scope["f"](), on(0, lambda: scope["f"]())) == ("inner", "assigned")
        assert scope["f"]() == "assigned"
        scope["f"] = dispatcher
        assert scope["f"]() == "outer"
    assert scope["f"] is original


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["f", "method"]), st.none() | st.integers(0, 9)))
)
def test_any_order_of_overrides_and_ends(on, steps):
    """A step overrides a slot on a thread, or else has the next thread end one of that thread's blocks."""

    class Owner:
        method = original

    scope, opened = {"f": original}, {}
    owners = {"f": scope, "method": Owner}
    calls = {"f": lambda: scope["f"](), "method": lambda: Owner().method()}
    for number, (thread, name, undo) in enumerate(steps):
        mine = opened.setdefault((thread, name), [])
        if undo is None:
            mine.append((on(thread, overriding, owners[name], name, answering(number)), number))
        elif mine:
            on((thread + 1) % 3, mine.pop(undo % len(mine))[0].end)
        for viewer in range(3):
            own = opened.get((viewer, name))
            assert on(viewer, calls[name]) == (own[-1][1] if own else "original")
    for mine in opened.values():
        for block, _ in mine:
            block.end()
    assert scope["f"] is vars(Owner)["method"] is original


def test_a_stored_dispatcher_serves_the_next_override():
    scope = {"f": original}
    with overriding(scope, "f", answering("first")):
        stored = scope["f"]
    with overriding(scope, "f", answering("second")):
        assert stored() == "second"
    assert stored() == "original"
