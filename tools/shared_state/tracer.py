"""Follows an operation line by line, and records the scanned writes that land on shared objects.

An object is shared if a global leads to it, or if it was there before the operation began.
It also records the globals that functions use without the compile lock.
"""

import dis
import gc
import inspect
import os
import sys
import threading
import unittest.mock
import warnings
from collections import deque
from collections.abc import MutableMapping, MutableSet
from types import FunctionType, ModuleType
from typing import NamedTuple
from weakref import WeakSet

import torch
import torch._dynamo

from shared_state.scan import BY_NAME, CONTENTS, GLOBAL, sites_in
from torchfix_fx.check.harness import Task
from torchfix_fx.editing.functions import code_tree, functions_in
from torchfix_fx.editing.modules import is_forwarded
from torchfix_fx.isolation import compiling_threads, lock_order

# These two make changes on torch's behalf.
FOLLOWED = (os.path.join(torch.__path__[0], ""), unittest.mock.__file__, warnings.__file__)
ON_BEHALF = ("unittest.mock", "torch.utils._config_module", "contextlib")  # Their caller is what matters.
CONTAINERS = (list, deque, MutableMapping, MutableSet, WeakSet)
DYNAMOS_LOCKS = {lock_order.DYNAMO, lock_order.TORCH_COMPILE_LOCK}
_UNKNOWN = object()
set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame


class Write(NamedTuple):
    state: str  # "module:global", or "module:Class.attribute"
    place: str
    under_compile_lock: bool


def _is(value, kinds):
    return issubclass(type(value), kinds)  # isinstance() would wake lazy objects.


def _follow(frame, path):
    """The objects along a path, found without running any code. None if it can't be done so."""
    found = [frame.f_locals.get(path[0], frame.f_globals.get(path[0], _UNKNOWN))]
    for name in path[1:]:
        value = inspect.getattr_static(found[-1], name, _UNKNOWN)
        if inspect.ismemberdescriptor(value) or inspect.isgetsetdescriptor(value):
            value = _UNKNOWN if _is(found[-1], type) else getattr(found[-1], name, _UNKNOWN)
        found.append(_UNKNOWN if type(value) is property else value)
    return None if any(each is _UNKNOWN for each in found) else found


def _label(holder):
    if _is(holder, ModuleType):
        return f"{holder.__name__}:"
    named = holder if _is(holder, (type, FunctionType)) else type(holder)
    return f"{named.__module__}:{named.__qualname__}."


def _place(frame):
    return f"{frame.f_code.co_filename.removeprefix(FOLLOWED[0])}:{frame.f_lineno}"


def _state_used(frame):
    """The globals in a function's code, and their attributes, named as for a write."""
    holder = _UNKNOWN
    for step in dis.get_instructions(frame.f_code):
        if step.opname == "LOAD_GLOBAL":
            yield f"{frame.f_globals.get('__name__')}:{step.argval}"
            holder = frame.f_globals.get(step.argval, _UNKNOWN)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and holder is not _UNKNOWN:
            yield _label(holder) + step.argval
            holder = inspect.getattr_static(holder, step.argval, _UNKNOWN)
        elif step.opname != "EXTENDED_ARG":
            holder = _UNKNOWN


class Tracer:
    def __init__(self):
        self.writes, self.lines_run = set(), set()
        self.used_unlocked, self._run_unlocked = {}, set()  # The first has a place for each piece of state.
        self._older, self._codes, self._importing = {}, {}, 0
        for function in functions_in(sys.modules[__name__]):
            for code in code_tree(function.__code__):
                torch._dynamo.eval_frame.skip_code(code)

    def run(self, operation):
        """On a new thread, so that what belongs to that thread is new too."""
        self._older = {id(each): each for each in gc.get_objects()}

        def traced():
            sys.settrace(self._hear)
            try:
                operation()
            finally:
                sys.settrace(None)

        Task(traced).result(900)

    def _hear(self, frame, event, _):
        code = frame.f_code
        if code.co_name == "<module>":  # Python's import lock covers what a module does as it loads.
            frame.f_trace_lines = False
            self._importing += {"call": 1, "return": -1}.get(event, 0)
            return self._hear
        if self._importing or not code.co_filename.startswith(FOLLOWED):
            return None
        if id(code) not in self._codes:
            self._without_dynamo(self._study, code)
        if event == "call" and id(code) not in self._run_unlocked:
            self._without_dynamo(self._record_uses, frame)
        _, sites, globals_used = self._codes[id(code)]
        if event == "line" and frame.f_lineno in sites:
            self.lines_run.add((code.co_filename, frame.f_lineno))
            for site in sites[frame.f_lineno]:
                self._without_dynamo(self._record, frame, site, globals_used)
        return self._hear if sites else None

    @staticmethod
    def _without_dynamo(function, *arguments):
        callback = set_eval_frame(None)
        try:
            function(*arguments)
        finally:
            set_eval_frame(callback)

    def _study(self, code):
        in_file = sites_in(code.co_filename) if os.path.exists(code.co_filename) else {}
        sites = {line: in_file[line] for _, _, line in code.co_lines() if line in in_file}
        steps = dis.get_instructions(code) if sites else ()
        self._codes[id(code)] = (code, sites, {each.argval for each in steps if "_GLOBAL" in each.opname})

    def _record_uses(self, frame):
        if not compiling_threads.is_compiling_here():
            self._run_unlocked.add(id(frame.f_code))
            for state in _state_used(frame):
                self.used_unlocked.setdefault(state, _place(frame))

    def _record(self, frame, site, globals_used):
        is_global = site.owner[0] not in frame.f_locals
        if is_global and site.owner[0] not in globals_used:  # A patch has pointed the name elsewhere.
            return
        if is_global and is_forwarded(frame.f_globals.get("__name__"), site.owner[0]):
            return
        state = self._state_written(frame, site, is_global)
        if state and not set(lock_order.held_here()) - DYNAMOS_LOCKS:  # Or a patch takes turns here.
            while frame.f_globals.get("__name__") in ON_BEHALF:
                frame = frame.f_back
                state = state.partition(" by ")[0] + f" by {frame.f_globals.get('__name__')}"
            self.writes.add(Write(state, _place(frame), compiling_threads.is_compiling_here()))

    def _state_written(self, frame, site, is_global):
        module = frame.f_globals.get("__name__")
        if site.kind == GLOBAL:
            return f"{module}:{site.name}"
        objects, path = _follow(frame, site.owner), list(site.owner)
        if objects is None or any(_is(each, threading.local) for each in objects):
            return None
        if site.kind == CONTENTS:
            if not _is(objects[-1], CONTAINERS):
                return None
        else:
            name = site.name
            if site.kind == BY_NAME:
                name = str(((name and _follow(frame, name)) or ["*"])[-1])
            kind = type(objects[-1])
            if type(inspect.getattr_static(kind, name, None)) is property or hasattr(kind, "_bypass_keys"):
                return None  # It is passed on to other code, which is followed in its turn.
            path.append(name)
        is_shared = [id(each) in self._older or _is(each, ModuleType) for each in objects]
        # A new object's own container is new, even if the collector doesn't track it.
        if not (is_global or is_shared[-1] or (site.kind == CONTENTS and any(is_shared[-2:]))):
            return None
        holders = [index for index, each in enumerate(objects) if not _is(each, CONTAINERS)]
        if is_global:
            holders = [index for index in holders if _is(objects[index], (ModuleType, type))]
        if holders:
            return _label(objects[holders[-1]]) + ".".join(path[holders[-1] + 1 :])
        return f"{module}:" + ".".join(path if is_global else [frame.f_code.co_name, *path])
