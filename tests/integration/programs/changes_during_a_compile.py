"""Changes one kind of state at one step of a compile, for every kind and step, and counts the wrong results.

    python changes_during_a_compile.py background|inline [STRIDE]

A step is a bytecode instruction that Dynamo traces, a value that it reads, a value that it builds a guard from, or the
backend. The change lasts, or is taken back some steps later. With a STRIDE, only every so-many-th step is tried.
"""

import enum
import json
import logging
import operator
import sys
import threading
import types
from collections import Counter

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.builder import VariableBuilder

import torchfix_fx

TAKEN_BACK_AFTER = (None, 1, 3, 10, 30)
X = torch.arange(1.0, 4.0)
STATE = types.SimpleNamespace()
GLOBAL = None


class Mode(enum.Enum):
    ADD = 1
    MULTIPLY = 2


class Adds:
    def apply(self, x):
        return x + 2


class Triples:
    def apply(self, x):
        return x * 3


def attribute(first, second, function):
    """Each kind is a function, and a way to put it in state 0 or 1."""
    return function, lambda state: setattr(STATE, "value", (first, second)[state])


def in_place(container, fill, function):
    def put(state):
        STATE.value = container
        fill(container, state)

    return function, put


def refill(*contents):
    def fill(container, state):
        container.clear()
        (container.extend if type(container) is list else container.update)(contents[state])

    return fill


def set_or_delete(holder, state):
    vars(holder).update(extra=1) if state else vars(holder).pop("extra", None)


def put_global(state):
    global GLOBAL
    GLOBAL = (2, 5)[state]


def closure():
    factor = None

    def put(state):
        nonlocal factor
        factor = (2, 5)[state]

    return lambda x: x * factor, put


def put_class(holder, state):
    holder.__class__ = (Adds, Triples)[state]


def put_layers(model, state):
    del model[1:]
    model.extend([torch.nn.Sigmoid()] * state)


def put_default(function, state):
    function.__defaults__ = ((2, 5)[state],)


class Branches(torch.nn.Module):
    def forward(self, x):
        return x * 2 if self.training else x + 7


def times(x):
    return x * STATE.value


def if_true(x):
    return x + 1 if STATE.value else x - 1


def call(x):
    return STATE.value(x)


def total(x):
    return x * sum(STATE.value)


KINDS = {
    "bool": attribute(True, False, if_true),
    "int": attribute(2, 5, times),
    "float": attribute(2.0, 5.0, times),
    "string": attribute("a", "b", lambda x: x + 1 if STATE.value == "a" else x - 1),
    "None": attribute(None, X, lambda x: -x if STATE.value is None else x + STATE.value),
    "enum": attribute(Mode.ADD, Mode.MULTIPLY, lambda x: x + 3 if STATE.value is Mode.ADD else x * 3),
    "tuple": attribute((1, 2), (1, 5), total),
    "dtype": attribute(torch.float16, torch.float64, lambda x: (x / 7).to(STATE.value).float()),
    "torch function": attribute(torch.sin, torch.cos, call),
    "builtin": attribute(operator.neg, abs, call),
    "function": attribute(lambda x: x + 1, lambda x: x * 4, call),
    "method": attribute(Adds().apply, Triples().apply, call),
    "object": attribute(Adds(), Triples(), lambda x: STATE.value.apply(x)),
    "module": attribute(torch.nn.Tanh(), torch.nn.Sigmoid(), call),
    "tensor's shape": attribute(torch.ones(2), torch.ones(5), lambda x: x * STATE.value.shape[0]),
    "tensor's dtype": attribute(X, X.int(), lambda x: x + 1 if STATE.value.is_floating_point() else x - 1),
    "requires_grad": attribute(
        X, X.clone().requires_grad_(), lambda x: x + 1 if STATE.value.requires_grad else x - 1
    ),
    "list's length": in_place([], refill([1], [1, 4]), total),
    "list's item": in_place([], refill([1, 2], [1, 4]), total),
    "dict's value": in_place({}, refill({"a": 2}, {"a": 5}), lambda x: x * STATE.value["a"]),
    "dict's key": in_place({}, refill({"a": 2}, {"b": 2}), lambda x: x + 1 if "a" in STATE.value else x - 1),
    "set": in_place(set(), refill({1}, {2}), lambda x: x + 1 if 1 in STATE.value else x - 1),
    "hasattr": in_place(Adds(), set_or_delete, lambda x: x + 1 if hasattr(STATE.value, "extra") else x - 1),
    "class": in_place(Adds(), put_class, lambda x: STATE.value.apply(x)),
    "eval()": in_place(Branches(), lambda model, state: model.train(not state), call),
    "layers": in_place(torch.nn.Sequential(torch.nn.Tanh()), put_layers, call),
    "default argument": in_place(lambda x, factor=0: x * factor, put_default, call),
    "global": (lambda x: x * GLOBAL, put_global),
    "closure": closure(),
}


class Steps:
    """Counts the steps of a compile, and acts at the chosen ones. Where that runs makes no difference to Dynamo."""

    count, actions = 0, {}

    def take(self):
        self.count += 1
        if action := self.actions.pop(self.count, None):
            action()

    def before_each_call_of(self, owner, name):
        method = getattr(owner, name)

        def counted(*args, **kwargs):
            self.take()
            return method(*args, **kwargs)

        setattr(owner, name, counted)


def backend(graph, inputs):
    steps.take()

    def run(*args):
        results["compiled calls"] += 1
        return graph(*args)

    return run


def trial(function, put, actions):
    """Returns how many steps the compile took, and whether both states then give the right value."""
    torch.compiler.reset()
    put(0)
    compiled = compile_it(function, backend=backend, dynamic=False)
    steps.count, steps.actions = 0, actions
    try:
        compiled(X)
    except (torch._dynamo.exc.TorchDynamoException, AssertionError):
        results["errors"] += 1
    assert torchfix_fx.wait_for_compiles(60)
    steps.actions, is_right = {}, True
    with torch.compiler.set_stance("eager_on_recompile"):
        for state in (0, 1):
            put(state)
            is_right &= torch.equal(compiled(X), function(X))
    return steps.count, is_right


def try_kind(name, stride):
    function, put = KINDS[name]
    before = results["compiled calls"]
    length, is_right = trial(function, put, {})
    assert is_right and results["compiled calls"] > before, f"{name} fails with no change at all"
    trials = [(step, later) for later in TAKEN_BACK_AFTER for step in range(1, length + 1)]
    for step, later in trials[len(name) % stride :: stride]:
        actions = {step: lambda: put(1)} | ({step + later: lambda: put(0)} if later else {})
        results["trials"] += 1
        if not trial(function, put, actions)[1]:
            wrong.append((name, step, later))


# A process with one thread checks no compile.
threading.Thread(target=threading.Event().wait, args=[86400], daemon=True).start()
logging.disable(logging.ERROR)
compile_it = {"background": torchfix_fx.compile_in_background, "inline": torch.compile}[sys.argv[1]]
compile_it(torch.neg)  # The package's patches go on first.
steps, results, wrong = Steps(), Counter(), []
steps.before_each_call_of(InstructionTranslatorBase, "step")
steps.before_each_call_of(VariableBuilder, "__call__")
steps.before_each_call_of(GuardBuilder, "get")
for kind in KINDS:
    try_kind(kind, stride=int(sys.argv[2]) if sys.argv[2:] else 1)
print(json.dumps({**results, "kinds": len(KINDS), "wrong": wrong}))
