"""Shows Dynamo torch's own code where other patches have changed it, and keeps it out of their bookkeeping.

Symptom: none on stock torch. Without this, compiled code that calls a patched function would trace the patch.
Cause: Dynamo inlines some of torch's functions, and anything that lies outside the folders that it skips.
Upstream: not a fault of torch.
Remove: with the last patch that needs it.
"""

import os
import sys
from types import CodeType
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Return, Target, modules, rewrite
from torchfix_fx.editing.edits import SET
from torchfix_fx.isolation import compiling_threads, lock_order
from torchfix_fx.patches.dynamo.cache_entries import run_uncompiled

FUNCTIONS, CONVERT, RULES = (
    "torch._dynamo.variables.functions",
    "torch._dynamo.symbolic_convert",
    "torch._dynamo.trace_rules",
)
CALLBACK = "torch._dynamo.convert_frame"
# Where the objects that compiled code can meet are defined: stand-ins, dispatchers, config.patch blocks and jobs.
OUR_FOLDERS = (
    ("torchfix_fx", "editing"),
    ("torchfix_fx", "isolation"),
    ("torchfix_fx.patches", "config"),
    ("torchfix_fx.patches", "threads"),
)


def apply(edits: Edits) -> None:
    _inline_stock_code(edits)
    _skip_our_folders(edits)
    _compile_nothing_under_our_locks(edits)


def _compile_nothing_under_our_locks(edits: Edits) -> None:
    """Inside a compiled call any frame goes to Dynamo, even one of a Counter or a finalizer."""
    convert = sys.modules[CALLBACK]

    @edits.surround(convert.CatchErrorsWrapper.__call__, part="compile_lock")
    def run_as_it_is() -> AroundHook:
        if lock_order.forbids_compiling(compiling_threads.more_than_one):
            return Return(run_uncompiled())
        lock_order.check(lock_order.TORCH_COMPILE_LOCK)
        yield


def _inline_stock_code(edits: Edits) -> None:
    variable = sys.modules[FUNCTIONS].UserFunctionVariable
    stock_get_code = variable.get_code

    @edits.replace(variable, "get_code")
    def get_code(self: object) -> CodeType:
        return rewrite.stock_code(stock_get_code(self))

    # The stock code reads a global that is now per thread. Its source is already the module's attribute.
    @edits.surround(sys.modules[CONVERT].InliningInstructionTranslator._load_global)
    def load_own_value(self: Any, inst: Any) -> AroundHook:
        if modules.is_forwarded(self.f_globals.get("__name__"), inst.argval):
            module, module_variable, source = self.get_globals_source_and_value(inst.argval)
            if not self.output.side_effects.has_pending_mutation_of_attr(module_variable, inst.argval):
                builder = sys.modules["torch._dynamo.variables.builder"].VariableBuilder(self, source)
                self.push(builder(getattr(module, inst.argval)))
                return Return(None)
        yield
        return None


def _skip_our_folders(edits: Edits) -> None:
    """Our objects stand where torch's would, in files that Dynamo skips."""
    rules: Any = sys.modules[RULES]
    paths = [os.path.join(sys.modules[package].__path__[0], name, "") for package, name in OUR_FOLDERS]
    folders = [rules._as_posix_path(path) for path in paths]
    pattern = rules.SKIP_DIRS_RE

    def restore() -> None:
        rules.SKIP_DIRS[:] = [folder for folder in rules.SKIP_DIRS if folder not in folders]
        rules._recompile_re()
        if pattern == rules.SKIP_DIRS_RE:
            rules.SKIP_DIRS_RE = pattern

    edits.note(f"{RULES}:SKIP_DIRS", SET, restore)
    edits.note(f"{RULES}:SKIP_DIRS_RE", SET, restore)
    rules.SKIP_DIRS.extend(folders)
    rules._recompile_re()


TARGETS = [
    Target(f"{CALLBACK}:CatchErrorsWrapper.__call__"),
    Target(f"{RULES}:SKIP_DIRS"),
    Target(f"{RULES}:_recompile_re", ""),
    Target(f"{FUNCTIONS}:UserFunctionVariable.get_code", "self"),
    Target(f"{CONVERT}:InliningInstructionTranslator.get_globals_source_and_value", "self, name"),
    Target(f"{CONVERT}:InliningInstructionTranslator._load_global", "self, inst"),
]
