"""Where patches tell what happened. Nobody listens unless the program is being watched."""

from collections.abc import Callable

WATCHING = "watching"  # What a fault is charged to, if it is in the recording and not in one of its patches.
listeners: list[Callable[..., None]] = []
# Is told the patch of each stand-in that is called. What it returns is kept until that call ends.
on_use: Callable[[str], object] | None = None


def emit(kind: str, **details: object) -> None:
    for listener in listeners:
        listener(kind, **details)
