"""Compares one file's records, stock beside patched, and runs what differs again to rule out noise."""

from typing import NamedTuple

from differential.runs import MODES, STOCK, Side

# A second thread at work may change how torch gets to a result, but not the result.
FIELDS = {
    "idle": ("verdict", "observed", "graphs", "compiles", "graph breaks", "warnings"),
    "awake": ("verdict", "observed"),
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
    noisy: int  # They differed at first, and not when they ran again.


def differences(one, other, fields):
    return [field for field in fields if one.get(field) != other.get(field)]


def compare(runs, file, mode):
    stock, fields = runs.kept(file, STOCK), FIELDS[mode]
    passing = [test for test, record in stock.items() if record["verdict"] == "passed"]
    patched = runs.kept(file, MODES[mode], passing) if passing else {}
    suspects = [
        test
        for test in passing
        if differences(stock[test], patched.get(test, {}), FIELDS["awake"] if test in ACCEPTED else fields)
    ]
    lost, different = [], []
    for test, description in confirm(runs, file, mode, suspects):
        (lost if description.startswith("verdict") else different).append(
            f"{file.name}::{test}: {description}"
        )
    noisy = len(suspects) - len(lost) - len(different)
    return Outcome(len(passing), lost, different + broken_programs(file, stock), noisy)


def broken_programs(file, stock):
    """These programs are written to pass, and one that fails on stock torch would be compared with nothing."""
    if file.name != "programs/test_patches.py":
        return []
    broken = [record for record in stock.values() if record["verdict"] in ("failed", "crashed")]
    return [f"{file.name}::{each['test']}: fails on stock torch; {each.get('error', '')}" for each in broken]


def confirm(runs, file, mode, suspects):
    """A difference is real if both sides, given just these tests, show it twice and agree with themselves."""
    sides = (Side(patched=False, awake=MODES[mode].awake), MODES[mode])
    rounds = []
    for _ in range(2):
        if suspects:
            stock, patched = (runs.again(file, side, suspects) for side in sides)
            rounds.append((stock, patched))
            suspects = [
                each for each in suspects if differences(stock[each], patched.get(each, {}), FIELDS[mode])
            ]
    for test in suspects:
        (stock, patched), (stock_again, _) = ((a[test], b.get(test, {})) for a, b in rounds)
        unsteady = differences(stock, stock_again, FIELDS[mode])
        real = [field for field in differences(stock, patched, FIELDS[mode]) if field not in unsteady]
        if real and stock["verdict"] == "passed":
            found = [f"{field} {stock.get(field)} -> {patched.get(field)}" for field in real]
            yield test, "; ".join([*found, patched.get("error", "")])
