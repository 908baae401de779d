"""Tells a plain assignment to a config module from the writes of a `with` block, by who makes it.

This reads frames by name, for config-patch alone. It may, since that patch ends with torch 2.11: all the code that
assigns settings there has been read and won't change. config.patch itself is never told apart in this way.
"""

import enum
import inspect
from typing import NamedTuple

from torchfix_fx.isolation import frames

_FORWARDERS = ("__setattr__", "__delattr__", "_set_alias_val", "load_config", "set_option")


class Kind(enum.Enum):
    PLAIN = enum.auto()
    ENTER = enum.auto()  # By a context manager of torch's, as it begins.
    EXIT = enum.auto()
    INTERNAL = enum.auto()  # By torch's other code.
    MOCK = enum.auto()


class Write(NamedTuple):
    kind: Kind
    for_user: bool = False  # For ENTER: the `with` statement is outside torch.


def current_write() -> Write:
    """What the assignment that this thread is making is."""
    callers = frames.callers()
    writer = next((frame for frame in callers if frame.f_code.co_name not in _FORWARDERS), None)
    if writer is None or frames.package_of(writer) != "torch":
        return Write(Kind.MOCK if writer and frames.module_of(writer) == "unittest.mock" else Kind.PLAIN)
    if writer.f_code.co_flags & inspect.CO_GENERATOR:
        writer = next(callers, writer)  # contextlib, which drives it.
    if writer.f_code.co_name == "__enter__":
        user = next((frame for frame in callers if frames.package_of(frame) != "contextlib"), writer)
        return Write(Kind.ENTER, for_user=frames.package_of(user) != "torch")
    return Write(Kind.EXIT if writer.f_code.co_name == "__exit__" else Kind.INTERNAL)


def same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, float, str) and one == other)
