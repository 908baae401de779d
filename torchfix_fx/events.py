"""Where patches tell what happened. Nobody listens unless the program is being watched."""

from collections.abc import Callable

WATCHING = "watching"  # What a fault is charged to, if it is in the recording and not in one of its patches.
listeners: list[Callable[..., None]] = []


def emit(kind: str, **details: object) -> None:
    for listener in listeners:
        listener(kind, **details)
