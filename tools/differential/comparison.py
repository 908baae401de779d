"""Compares one file's records, stock beside patched.

What differs runs again on both sides. It is noise only if stock torch doesn't agree with itself: a difference that
comes and goes on the patched side alone is the kind that matters most.
"""

from typing import NamedTuple

from differential.runs import STOCK, Side

REPEATS = 3
# A second thread at work may change how torch gets to a result, but not the result.
FIELDS = {
    "idle": ("verdict", "observed", "graphs", "compiles", "graph breaks", "warnings"),
    "awake": ("verdict", "observed"),
    "busy": ("verdict", "observed", "busy thread"),
}
# These may differ in all but their verdict and what they observe.
ACCEPTED = {
    "test_compiled_code_calls_what_is_patched[block-False]": "up to 2.11, stock recompiles for each block's new class",
    "MiscTests::test_id_guarded_class": "its graph has part of an address as a constant",
    "MiscTests::test_numpy_torch_operators": "it walks a set of functions, in the order of their addresses",
    "GraphPicklerCpuTests::test_multi_threading_graph_pickler_cpu": "its own threads share one compile",
}


class Outcome(NamedTuple):
    passing: int  # On stock torch.
    lost: list[str]
    different: list[str]
    noisy: int  # They differed, but stock torch also differs from itself.


def differences(one, other, fields):
    return [field for field in fields if one.get(field) != other.get(field)]


def compare(runs, file, mode):
    stock, passing = passing_on_stock(runs, file)
    patched = runs.kept(file, Side(patched=True, mode=mode), passing) if passing else {}
    suspects = [
        test for test in passing if differences(stock[test], patched.get(test, {}), fields_of(test, mode))
    ]
    # Stock torch fails beside the busy thread, so there the tests are held against their results without it.
    sides = (STOCK if mode == "busy" else Side(patched=False, mode=mode), Side(patched=True, mode=mode))
    rounds = [(stock, patched)]
    rounds += [
        [runs.again(file, side, suspects) for side in sides] for _ in range(REPEATS if suspects else 0)
    ]
    lost, different = [], []
    for test in suspects:
        pairs = [(one.get(test, {}), other.get(test, {})) for one, other in rounds]
        if description := judge(pairs, fields_of(test, mode)):
            (lost if description.startswith("verdict") else different).append(
                f"{file.name}::{test}: {description}"
            )
    noisy = len(suspects) - len(lost) - len(different)
    return Outcome(len(passing), lost, different + broken_programs(file, stock), noisy)


def passing_on_stock(runs, file):
    stock = runs.kept(file, STOCK)
    return stock, [test for test, record in stock.items() if record["verdict"] == "passed"]


def lost_by_stock(runs, file):
    """How many tests stock torch loses beside the busy thread, in one run."""
    _, passing = passing_on_stock(runs, file)
    busy = runs.kept(file, Side(patched=False, mode="busy"), passing) if passing else {}
    return sum(busy.get(test, {}).get("verdict") != "passed" for test in passing)


def fields_of(test, mode):
    return FIELDS["awake"] if test in ACCEPTED and mode == "idle" else FIELDS[mode]


def judge(pairs, fields):
    """Describe the real differences in a test's (stock, patched) records. The first pair ran with its whole file."""
    (first, _), (again, _) = pairs[:2]
    if any(stock.get("verdict") != "passed" for stock, _ in pairs[1:]):
        return ""
    found = []
    for field in fields:
        if all(stock.get(field) == again.get(field) for stock, _ in pairs[1:]):
            # Earlier tests can change what one does. Then the first pair has nothing to be checked against.
            steady = pairs if first.get(field) == again.get(field) else pairs[1:]
            if odd := [patched for _, patched in steady if patched.get(field) != again.get(field)]:
                change = f"{field} {again.get(field)} -> {odd[0].get(field)}"
                found.append(
                    f"{change} in {len(odd)} of {len(steady)} runs {odd[0].get('error', '')}".strip()
                )
    return "; ".join(found)


def broken_programs(file, stock):
    """These programs are written to pass, and one that fails on stock torch would be compared with nothing."""
    if file.name != "programs/test_patches.py":
        return []
    broken = [record for record in stock.values() if record["verdict"] in ("failed", "crashed")]
    return [f"{file.name}::{each['test']}: fails on stock torch; {each.get('error', '')}" for each in broken]
