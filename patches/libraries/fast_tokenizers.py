"""Lets threads call one fast tokenizer with different options.

Symptom: text is cut or padded by another thread's options, or gets the special tokens of the other side of a
    translation; "Already borrowed".
Cause: a call stores its options in the Rust tokenizer, and then encodes.
Upstream: no report known.
Remove: when the options are arguments of the encoding.

The calls of one tokenizer take turns. Its state is in Rust, and a copy for each thread would miss later changes,
such as added tokens.
"""

import sys
import weakref
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import lock_order
from torchfix_fx.isolation.locks import Lock
from torchfix_fx.native import mutex
from torchfix_fx.patches.libraries.subclasses import around_methods

MODULE = "transformers.tokenization_utils_base"
# These set the options and encode. `__call__` also switches between the source and the target language.
ENCODERS = ("_encode_plus", "_batch_encode_plus")
EFFECTS = ["Wraps the encoding methods of each tokenizer class that is defined later."]

# By the id of the Rust tokenizer, which copies may share. An entry lasts only as long as the calls that use it.
_locks = weakref.WeakValueDictionary[int, Lock]()


def backend_of(tokenizer: object) -> object:
    """The Rust tokenizer, if it is a fast one."""
    is_fast = hasattr(type(tokenizer), "set_truncation_and_padding")
    return getattr(tokenizer, "_tokenizer", None) if is_fast else None


def _take_turns(tokenizer: object, options: dict[str, Any]) -> AroundHook:
    if (backend := backend_of(tokenizer)) is not None:
        with mutex:
            # It insists, because a thread that waits for Rust to encode a large batch seems to stand still.
            lock = _locks.setdefault(id(backend), Lock(lock_order.TOKENIZER, insists=True))
        yield from lock.around()()


def apply(edits: Edits) -> None:
    around_methods(edits, sys.modules[MODULE].PreTrainedTokenizerBase, ("__call__", *ENCODERS), _take_turns)


TARGETS = [Target(f"{MODULE}:PreTrainedTokenizerBase._encode_plus")]
