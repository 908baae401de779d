"""Tells a plain assignment to a config module from the writes of one of torch's own `with` blocks."""

from __future__ import annotations

import inspect
from types import FrameType

from torchfix_fx.threads import module_of

PLAIN, ENTER, EXIT, INTERNAL, MOCK = "plain", "enter", "exit", "internal", "mock"
_FORWARDERS = ("__setattr__", "_set_alias_val", "load_config", "set_option")


def kind_of_write(frame: FrameType) -> str:
    """ENTER or EXIT for a context manager of torch's, INTERNAL for its other code, else MOCK or PLAIN."""
    while frame.f_code.co_name in _FORWARDERS and frame.f_back is not None:
        frame = frame.f_back
    if module_of(frame).partition(".")[0] != "torch":
        return MOCK if module_of(frame) == "unittest.mock" else PLAIN
    if frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back is not None:
        frame = frame.f_back  # contextlib, which drives it.
    return {"__enter__": ENTER, "__exit__": EXIT}.get(frame.f_code.co_name, INTERNAL)


def same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, float, str) and one == other)
