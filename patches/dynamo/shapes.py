"""The few objects of Dynamo's that these patches pass around."""

from types import CodeType
from typing import Any, Protocol


class Frame(Protocol):
    """A call that is about to run."""

    f_code: CodeType
    f_locals: dict[str, Any]


class GuardManager(Protocol):
    """The guards of one cache entry."""

    def check(self, f_locals: dict[str, Any]) -> bool: ...


class GlobalState(Protocol):
    """A snapshot of torch's process-wide settings."""

    def check(self) -> bool: ...
