"""Where patches tell what happened. Nobody listens unless the program is being watched."""

from collections.abc import Callable

listeners: list[Callable[..., None]] = []


def emit(kind: str, **details: object) -> None:
    for listener in listeners:
        listener(kind, **details)
