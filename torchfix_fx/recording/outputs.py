"""Tells the files that a report or a timeline may replace from the user's own."""

import json
from pathlib import Path

LARGEST_OUTPUT = 2**30  # In bytes. Anything larger, such as a checkpoint, is refused unread.


def may_overwrite(path: Path) -> bool:
    """Only an empty file, or an earlier run's output: `run --json train.py config.yaml` is an easy slip."""
    if not path.is_file() or not path.stat().st_size:  # A pipe or a terminal is no file.
        return True
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size < LARGEST_OUTPUT else None
    except (ValueError, RecursionError):
        return False
    match content:
        case {"version": int(), "fixes_on": bool(), "findings": list()}:
            return True
        case {"traceEvents": [*events], "displayTimeUnit": "ms", **others} if not others:
            return all(map(_is_our_event, events))
    return False


def _is_our_event(event: object) -> bool:
    """Profilers write the same format."""
    match event:
        case {"name": "thread_name"} | {"args": {"kind": str(), "advice": str()}}:
            return True
    return False
