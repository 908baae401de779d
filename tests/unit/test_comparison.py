"""The differential run's judge has to be able to fail."""

from types import SimpleNamespace

import pytest
from differential import comparison

PASSED, FAILED = {"verdict": "passed", "graphs": 1}, {"verdict": "failed", "graphs": 1}
OTHER_GRAPH = {**PASSED, "graphs": 2}


class Runs:
    """Answers each run of a side with the next of its records. None is a test that never ran."""

    def __init__(self, stock, patched):
        self.records = {False: iter(stock), True: iter(patched)}

    def kept(self, file, side, only=None):
        record = next(self.records[side.patched])
        return {} if record is None else {"test": {"test": "test", **record}}

    again = kept


@pytest.mark.parametrize(
    ("stock", "patched", "lost_different_noisy"),
    [
        ([PASSED], [PASSED], (0, 0, 0)),
        ([FAILED], [], (0, 0, 0)),
        ([PASSED] * 4, [FAILED] * 4, (1, 0, 0)),
        ([PASSED] * 4, [None] * 4, (1, 0, 0)),
        ([PASSED] * 4, [OTHER_GRAPH] * 4, (0, 1, 0)),
        ([PASSED] * 4, [FAILED, PASSED, PASSED, PASSED], (1, 0, 0)),
        ([PASSED] * 4, [OTHER_GRAPH, PASSED, OTHER_GRAPH, PASSED], (0, 1, 0)),
        ([PASSED, PASSED, FAILED, PASSED], [FAILED] * 4, (0, 0, 1)),
        ([PASSED, PASSED, OTHER_GRAPH, PASSED], [OTHER_GRAPH] * 4, (0, 0, 1)),
        ([PASSED, PASSED, OTHER_GRAPH, PASSED], [FAILED] * 4, (1, 0, 0)),
        ([PASSED, *[OTHER_GRAPH] * 3], [OTHER_GRAPH] * 4, (0, 0, 1)),
        ([PASSED, *[OTHER_GRAPH] * 3], [OTHER_GRAPH, OTHER_GRAPH, PASSED, OTHER_GRAPH], (0, 1, 0)),
    ],
)
def test_verdict(stock, patched, lost_different_noisy):
    outcome = comparison.compare(Runs(stock, patched), SimpleNamespace(name="file.py"), "idle")
    assert (len(outcome.lost), len(outcome.different), outcome.noisy) == lost_different_noisy


def test_a_fault_of_the_busy_thread_counts_and_a_graph_does_not():
    file, disturbed = SimpleNamespace(name="file.py"), {**PASSED, "busy thread": "faults", "error": "why"}
    assert not comparison.compare(Runs([PASSED], [OTHER_GRAPH]), file, "busy").different
    (line,) = comparison.compare(Runs([PASSED] * 4, [disturbed, *[PASSED] * 3]), file, "busy").different
    assert "1 of 4 runs why" in line


def test_a_program_of_ours_that_fails_on_stock_torch_fails_the_run():
    file = SimpleNamespace(name="programs/test_patches.py")
    assert comparison.compare(Runs([FAILED], []), file, "idle").different
