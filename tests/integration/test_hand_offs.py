"""Work that is handed to another thread from inside a block goes as on stock torch."""

import json
from pathlib import Path

import torch

PROGRAM = Path(__file__).with_name("programs") / "hand_offs.py"
# docs/limits.md has this under "What the package changes on purpose".
ON_PURPOSE = (
    {"config.patch in_an_old_pool", "config.patch in_an_old_thread_pool"}
    if torch.__version__ < "2.12"
    else set()
)


def test_every_block_operation_and_way(python):
    stock, patched = (json.loads(python(PROGRAM.read_text(), TORCHFIX_FX_DISABLE=off).stdout) for off in "10")
    working = {name: result for name, result in stock.items() if not str(result).startswith("raised")}
    assert len(working) > 60
    assert {
        name: (result, patched[name]) for name, result in working.items() if patched[name] != result
    }.keys() == ON_PURPOSE
