"""The part of aot-switches that deals with anomaly detection, which AOTAutograd uses only to get stack traces.

While it is on, a thread that makes an autograd node runs Python with a parameter's mutex held. A compiled call waits
for that mutex with the GIL held. So once a second thread is at work it stays off, and the traces come from the graph.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from torchfix_fx.isolation import compiling_threads

_turned_on = False  # By AOTAutograd, and not by the program.


@contextmanager
def detect_anomaly(check_nan: bool) -> Iterator[None]:
    """Blocks have to be properly nested, also across threads."""
    global _turned_on
    was_on = torch.is_anomaly_enabled()
    if _turned_on or (compiling_threads.more_than_one and not was_on):
        yield
        return
    with torch.autograd.detect_anomaly(check_nan=check_nan):
        try:
            _turned_on = not was_on
            yield
        finally:
            _turned_on = False


def turn_off() -> None:
    """The second thread may arrive in the middle of a block."""
    if _turned_on:
        torch.set_anomaly_enabled(False)


def fill_in_stack_traces(roots: list[Any]) -> None:
    """Give each autograd node the stack trace of its first node in the forward graph."""
    mode = sys.modules["torch.fx.experimental.proxy_tensor"].get_proxy_mode()
    if mode is None or not compiling_threads.more_than_one:
        return
    traces = {node.meta.get("seq_nr"): node.stack_trace for node in reversed(mode.tracer.graph.nodes)}
    for node in _nodes_behind(roots):
        if trace := traces.get(node._sequence_nr()):
            node.metadata.setdefault("traceback_", [trace])


def grad(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
    """If the backward pass fails, warn of the forward call that it was at, as anomaly detection would."""

    def finish(number: int, *_: object) -> None:
        unfinished.pop(number, None)

    unfinished = {}
    for node in _nodes_behind([each.grad_fn for each in outputs]) if compiling_threads.more_than_one else ():
        if "traceback_" in node.metadata:
            unfinished[node._sequence_nr()] = node
            node.register_hook(partial(finish, node._sequence_nr()))
    try:
        return torch.autograd.grad(outputs, *args, **kwargs)
    except Exception:
        if unfinished and not torch.is_anomaly_enabled():
            _warn_of(unfinished[max(unfinished)])  # Autograd runs the newest node first.
        raise
    finally:
        unfinished.clear()  # The hooks would keep their own nodes alive.


def _warn_of(node: Any) -> None:
    trace = "".join(node.metadata["traceback_"])
    with suppress(Warning):  # Under `-W error` it would hide the error itself.
        warnings.warn(f"{node.name()} failed. The forward call that caused the error:\n{trace}", stacklevel=2)


def _nodes_behind(roots: list[Any]) -> Iterator[Any]:
    todo, seen = list(roots), {None}
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            todo += [earlier for earlier, _ in node.next_functions]
            yield node
