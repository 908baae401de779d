"""The files that reports and timelines go to.

Guarantees: a file is replaced in one step, so a reader never finds half of one. Only an empty file, or an earlier
    run's output, is replaced: `run --json train.py config.yaml` is an easy slip.
"""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

LARGEST_OUTPUT = 2**30  # In bytes. Anything larger, such as a checkpoint, is refused unread.
PID = "{pid}"
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_OPEN_FILES = (*_STANDARD_STREAMS, "/dev/fd/", "/proc/")


class Unusable(Exception):
    """Its message completes the name of a setting."""


def path_of(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def for_process(path: Path, pid: int) -> Path:
    return path.with_name(path.name.replace(PID, str(pid)))


def with_tag(path: Path, tag: str) -> Path:
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


class Destination:
    """Making one checks that it can be used, and creates nothing."""

    def __init__(self, path: Path) -> None:
        try:
            self.is_stream = str(path).startswith(_OPEN_FILES) or (path.exists() and not path.is_file())
            self.path = path if self.is_stream else Path(os.path.realpath(path))
            self._check()
        except OSError as error:
            raise Unusable(f"can't write {path}: {error.strerror}") from None
        self.known = self._version()

    def _check(self) -> None:
        path = self.path
        if path.is_dir():
            raise Unusable(f"can't write {path}: it is a folder")
        if not path.parent.is_dir():
            raise Unusable(f"can't write {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise Unusable(f"can't write {path}: permission denied")
        if not self.is_stream and path.exists() and path.stat().st_size and not _is_our_output(path):
            raise Unusable(f"won't overwrite {path}, which is not a report or a timeline")

    def _version(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            facts = self.path.stat()
            return facts.st_ino, facts.st_size, facts.st_mtime_ns
        return None

    def write(self, content: object) -> None:
        """Raises OSError, or Unusable if the program has taken the file for itself."""
        text = json.dumps(content)
        if self.is_stream:
            # A socket, which systemd gives a service for its output, can't be opened by name.
            standard = _STANDARD_STREAMS.get(str(self.path))
            with open(os.dup(standard) if standard else self.path, "a") as stream:
                stream.write(f"{text}\n")
            return
        if self._version() not in (self.known, None) and not _is_our_output(self.path):
            raise Unusable(f"{self.path} now holds something else")
        draft = self.path.with_name(f".torchfix-fx.{os.getpid()}.draft")
        try:
            if self.path.exists() and not os.access(draft.parent, os.W_OK):
                self.path.write_text(text)  # Only the file itself is ours to write.
            else:
                draft.write_text(text)
                with suppress(OSError):
                    shutil.copymode(self.path, draft)
                shutil.move(draft, self.path)  # It copies where a rename can't, as onto a container's mount.
        finally:
            with suppress(OSError):
                draft.unlink()
        self.known = self._version()


def _is_our_output(path: Path) -> bool:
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
        case {"name": "thread_name" | "process_name"} | {"args": {"kind": str(), "advice": str()}}:
            return True
        case {"cat": "subject" | "waits-for"}:
            return True
    return False
