import json

import pytest

from torchfix_fx.check.harness import in_parallel
from torchfix_fx.recording import gathering, journal, summary, timeline


@pytest.fixture(autouse=True)
def empty_journal(monkeypatch):
    monkeypatch.setattr(journal, "_records", {})
    monkeypatch.setattr(journal, "began", 1.0)


def summary_so_far():
    return summary.summary(gathering.merged(journal.blank_report(), [journal.report()]))


def test_counts_are_exact_across_threads():
    in_parallel(lambda _: [journal.add(journal.finding("trace", "traced", None)) for _ in range(5000)], 4)
    assert journal.report()["counts"]["trace"] == 20_000


def test_the_first_and_the_latest_are_kept():
    for number in range(1, 1001):
        journal.add(journal.finding("trace", "traced", None, at=number))
    assert [each["at"] for each in journal.report()["findings"]] == [*range(1, 21), *range(981, 1001)]


def test_names_stay_text(caplog):
    name = "evil\x1b[2J\nname\udc80"
    journal.add(journal.finding("seed-set", "seeded", "model.py:1")._replace(thread=name))
    assert json.loads(json.dumps(journal.report()))["findings"][0]["thread"] == name
    events = timeline.timeline(0, [(journal.report(), journal.report()["findings"])])["traceEvents"]
    assert json.loads(json.dumps(events))[1]["args"]["name"] == name
    for text in (summary_so_far(), *caplog.messages):
        assert "possible: evil\\x1b[2J\\nname\\udc80 (model.py:1)" in text
    assert caplog.records[0].finding["kind"] == "seed-set"


def test_the_summary_puts_the_worst_first():
    for kind in ("compile-once", "wait", "default-dtype", "fx-error"):
        journal.add(journal.finding(kind, "did something", None))
    headings = [line for line in summary_so_far().splitlines() if line.endswith(":")]
    assert headings == ["errors:", "races that remain:", "waits:", "races prevented:"]
