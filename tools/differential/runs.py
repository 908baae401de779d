"""Hands test files to workers, and keeps their records so that a run can be resumed."""

import hashlib
import json
import subprocess
import threading
from pathlib import Path
from typing import NamedTuple

from environments import ROOT, variables_for

WORKER = Path(__file__).with_name("worker.py")
# The files that a program under test runs.
PACKAGE = [
    "patches/**/*.py",
    "torchfix_fx/*.py",
    *(f"torchfix_fx/{name}/**/*.py" for name in ("editing", "isolation", "engine", "recording")),
]


class Side(NamedTuple):
    patched: bool
    mode: str  # What the other threads do; see neighbours.py.


MODES = ("idle", "awake", "busy")
STOCK = Side(patched=False, mode="idle")


def digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


class Runs:
    """The runs in one environment. Each thread that uses it gets a stock and a patched worker."""

    def __init__(self, python, results, watch=False, enable=""):
        self.python, self.results, self.watch, self.enable = python, results, watch, enable
        self.harness = digest(WORKER.with_name(f"{name}.py") for name in ("worker", "recorder", "neighbours"))
        self.package = digest(path for pattern in PACKAGE for path in ROOT.glob(pattern))
        self.workers = {}
        self.version = subprocess.check_output(
            [python, "-c", "import importlib.metadata as m; print(m.version('torch'))"], text=True
        ).strip()

    def kept(self, file, side, only=None):
        """A file's records from an earlier run of the same file, torch, harness and package, or else from a new one."""
        package = (
            (self.package + ("-watched" if self.watch else "") + self.enable) if side.patched else "stock"
        )
        folder = self.results / self.version / self.harness / f"{side.mode}-{package}"
        finished = folder / f"{file.name}.{digest([file.path])}.{file.one_in}.{file.inductor}.jsonl"
        if not finished.exists():
            partial = finished.with_suffix(".partial")
            self._run(file, side, only, partial)
            partial.rename(finished)
        return read(finished)

    def again(self, file, side, only):
        output = self.results / self.version / "again" / f"{file.name}.{side.patched}.jsonl"
        self._run(file, side, only, output)
        return read(output)

    def _run(self, file, side, only, output):
        output.parent.mkdir(parents=True, exist_ok=True)
        job = {
            "path": str(file.path),
            "tests": str(file.root),
            "output": str(output),
            "only": only,
            "names": file.names,
            "one_in": file.one_in,
            "inductor": file.inductor,
            "watch": self.watch and side.patched,
            "mode": side.mode,
            "seconds": 60 if only is None else 240,
        }
        worker = self._worker(side.patched)
        print(json.dumps(job), file=worker.stdin, flush=True)
        if not any(line.startswith("finished") for line in worker.stdout):
            raise RuntimeError(f"the worker died on {file.name}")

    def _worker(self, patched):
        key = (threading.get_ident(), patched)
        if key not in self.workers:
            variables = {
                **variables_for(self.python),
                "TORCHFIX_FX_DISABLE": "0" if patched else "1",
                "TORCHFIX_FX_ENABLE": self.enable,
                "HF_HUB_OFFLINE": "1",
                "PYTHONHASHSEED": "0",
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                "TORCHINDUCTOR_COMPILE_THREADS": "1",
                # A hit would skip the graphs that are being compared.
                "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
                "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
            }
            pipe = subprocess.PIPE
            self.workers[key] = subprocess.Popen(
                [self.python, WORKER], env=variables, stdin=pipe, stdout=pipe, text=True
            )
        return self.workers[key]

    def close(self):
        for worker in self.workers.values():
            worker.communicate(timeout=60)


def read(path):
    return {record["test"]: record for record in map(json.loads, path.read_text().splitlines())}
