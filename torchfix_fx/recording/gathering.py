"""Reads what the processes of a run have saved, and makes one report of it."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

from torchfix_fx.recording import journal
from torchfix_fx.recording.kinds import KINDS

Report = dict[str, Any]
MOST_QUIET = 256  # A DataLoader starts new workers for each epoch.


class Gatherer:
    def __init__(self, folder: Path) -> None:
        self.folder, self.reports = folder, dict[str, Report]()
        self.make_the_folder()

    def make_the_folder(self) -> None:
        """A worker may run as another user. Anyone who knows its name can write there, and nobody can list it."""
        for folder, mode in ((self.folder.parent, 0o711), (self.folder, 0o733)):
            folder.mkdir(exist_ok=True)
            folder.chmod(mode)

    def collect(self) -> list[Report]:
        """The reports that have changed. Each file is taken away, so the next one under its name is news."""
        if not self.folder.exists():  # Something has cleared the temporary files.
            self.make_the_folder()
        news, taken = [], self.folder / "taken"
        for path in list(self.folder.glob("*.report")):
            report = json.loads(path.replace(taken).read_bytes())
            if path.stem in self.reports or self._is_worth_keeping(report):
                self.reports[path.stem] = report
                news.append(report)
        return news

    def _is_worth_keeping(self, report: Report) -> bool:
        if len(self.reports) < MOST_QUIET or any(report["counts"].values()) or report["in_flight"]:
            return True
        return not report["overlaps"].keys() <= {
            name for each in self.reports.values() for name in each["overlaps"]
        }

    def timeline_of(self, report: Report) -> list[dict[str, Any]]:
        """A process that was killed has its last findings only in its report."""
        path = self.folder / f"{report['pid']}-{report['began']}.timeline"
        saved = [journal.Finding(*each) for each in json.loads(path.read_bytes())] if path.exists() else []
        found = [*map(journal.as_json, saved), *report["in_flight"], *report["findings"]]
        return list({(each["kind"], each["thread_id"], each["at"]): each for each in found}.values())


def merged(program: Report, reports: list[Report]) -> Report:
    """`program` gives the facts of the run itself. Each finding gets the pid and the rank of its process."""
    reports = sorted(reports, key=lambda each: (-1 if each["rank"] is None else each["rank"], each["began"]))
    with_torch = [each for each in reports if each["watchers"]] or reports or [program]

    def total(key: str) -> dict[str, Any]:
        sums = Counter[str]()
        for report in reports:
            sums.update(report[key])
        return {**program[key], **sums}

    def union(key: str) -> list[str]:
        return list(dict.fromkeys(name for report in reports for name in report[key]))

    def findings(key: str) -> list[dict[str, Any]]:
        found = [{**each, "pid": its["pid"], "rank": its["rank"]} for its in reports for each in its[key]]
        return sorted(found, key=lambda each: (list(KINDS).index(each["kind"]), each["at"]))

    return {
        **program,
        "fixes_on": all(each["fixes_on"] for each in with_torch),
        "failed_patches": {name: why for each in reports for name, why in each["failed_patches"].items()},
        **{key: union(key) for key in ("watchers", "patches_off")},
        **{key: total(key) for key in ("counts", "seconds", "overlaps")},
        **{key: findings(key) for key in ("findings", "in_flight")},
        "pending_compiles": sum(each["pending_compiles"] for each in reports),
        "processes": [
            {key: each[key] for key in ("pid", "rank", "began", "fixes_on", "watchers", "counts")}
            for each in reports
        ],
    }
