"""Lets threads call a function with @record_function(...) at the same time.

Symptom: the label's range in a profile ends early, or is missing.
Cause: the open range is kept on the decorator, so one thread's call ends another's.
Upstream: no report known.
Remove: when the decorator makes a new range object for each call.
"""

import torch

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation import threads


def _copy_off_the_main_thread(label: object) -> object:
    # A subclass may keep state of its own, such as a count of calls.
    if threads.on_main_thread() or type(label) is not torch.autograd.profiler.record_function:
        return label
    # copy.copy runs Python, which Dynamo would look at inside a compiled call.
    own = object.__new__(type(label))
    vars(own).update(vars(label))
    return own


def apply(edits: Edits) -> None:
    kind = torch.autograd.profiler.record_function
    own_label = edits.with_fallback(_copy_off_the_main_thread, kind._recreate_cm)

    # TorchScript compiles each method that the class has under the method's own name, so this has another.
    def label_for_one_call(label: object) -> object:
        return label if torch.compiler.is_dynamo_compiling() else own_label(label)

    edits.set(kind, "_recreate_cm", label_for_one_call)


TARGETS = [
    Target("torch.autograd.profiler:record_function._recreate_cm"),
    Target("torch.autograd.profiler:record_function.__enter__", "self"),
]
