"""Keeps another thread's trace or export out of Dynamo's graphs and guards.

Symptom: a compiled function that uses math.sqrt, max or an fx.wrap function recompiles, or its compile
    fails, while another thread traces or exports.
Cause: Dynamo guards on the identity of those functions, and reads nn.Module's methods from the class dict.
Upstream: no report known.
Remove: with fx-hooks and export-builtins, whose stand-ins it looks through.
"""

import builtins
import inspect
import math
import sys
from functools import partial
from typing import Any

from torchfix_fx import stand_ins, threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

VARIABLES = "torch._dynamo.variables"
PINNED = "__original"
CLASS_LOOKUPS = ("_getattr_static", "lookup_class_mro_attr", "lookup_cls_mro_attr")


def ORIGINAL_OR_STAND_IN(builder: Any, guard: Any, accepted: tuple[object, ...]) -> None:
    """A guard, named as Dynamo names them. The test is a C method, so warm calls run no more Python."""
    add = builder.get_guard_manager(guard).add_lambda_guard
    description = [f"___check_obj_id({guard.name}, {id(accepted[0])})"]
    try:
        add(accepted.__contains__, description)
    except TypeError:  # Later releases also want the user's stack.
        add(accepted.__contains__, description, guard.user_stack)


def apply(edits: Edits) -> None:
    _guard_on_either(edits)
    _know_max_and_min(edits)
    _look_through_methods(edits)


def _guard_on_either(edits: Edits) -> None:
    builder, fx = sys.modules[f"{VARIABLES}.builder"], sys.modules["torch.fx._symbolic_trace"]
    stock_build = builder.VariableBuilder.__call__
    of_math = {id(value) for value in vars(math).values() if callable(value)}
    coverable = of_math | {id(stand_ins.original_of(value)) for value in (builtins.max, builtins.min)}
    function_types = (type(math.sqrt), type(apply))

    def may_be_covered(value: Any) -> bool:
        if id(value) in coverable or id(value) in stand_ins.originals:
            return True
        wrapped = (id(getattr(value, "__globals__", None)), value.__name__) in fx._wrapped_fns_to_patch
        return wrapped or stand_ins.was_covered(value)

    @edits.replace(builder.VariableBuilder, "__call__")
    def build(self: Any, value: Any) -> Any:
        if type(value) not in function_types or not may_be_covered(value):
            return stock_build(self, value)
        # math.sqrt needs no help; a bare sqrt does.
        if id(value) in of_math and hasattr(self.source, "member"):
            return stock_build(self, value)
        # Only a global can be covered. Nested regions tell other functions apart by their sources.
        if not hasattr(getattr(self.source, "base", self.source), "global_name"):
            return stock_build(self, stand_ins.as_seen_here(value))
        output, original = self.tx.output, stand_ins.original_of(value)
        if _is_portable(output) or stand_ins.is_covered_here(original) or _is_pinned(self.source):
            return stock_build(self, stand_ins.as_seen_here(value))
        accepted = (original, stand_ins.stand_in_for(original))
        builder.install_guard(self.source.make_guard(partial(ORIGINAL_OR_STAND_IN, accepted=accepted)))
        # Dynamo's own guards go on a name that no trace will replace.
        pinned = sys.modules["torch._dynamo.source"].GlobalSource(
            output.install_global_by_id(PINNED, original)
        )
        return stock_build(builder.VariableBuilder(self.tx, pinned), original)


def _is_portable(output: Any) -> bool:
    """Exported and precompiled code has to load where this package isn't installed."""
    ahead_of_time = any(
        frame.f_code.co_name == "fullgraph_capture" for frame in threads.stack(sys._getframe())
    )
    return bool(output.export or getattr(output, "package", None) or ahead_of_time)


def _is_pinned(source: Any) -> bool:
    return str(getattr(source, "global_name", "")).startswith(PINNED)


def _method_as_seen_here(found: Any) -> Any:
    return found if id(found) in stand_ins.originals else stand_ins.as_seen_here(found)


def _know_max_and_min(edits: Edits) -> None:
    """Dynamo tells max from min by comparing with the builtins, so it would mistake one for the other."""
    for module in (f"{VARIABLES}.builtin", f"{VARIABLES}.lazy"):
        for name in ("max", "min"):
            edits.set(sys.modules[module], name, stand_ins.original_of(getattr(builtins, name)))
    list_builtins = sys.modules["torch._dynamo.trace_rules"]._builtin_function_ids.lazy_initializer
    edits.redirect(
        list_builtins, {"builtins.__dict__.items": lambda: stand_ins.Snapshot(vars(builtins)).items()}
    )


def _look_through_methods(edits: Edits) -> None:
    def unwrap_result(owner: Any, name: str, everywhere: bool = False) -> None:
        stock_lookup = getattr(owner, name)

        @edits.replace(owner, name, everywhere=everywhere)
        def lookup(*args: Any, **kwargs: Any) -> Any:
            return _method_as_seen_here(stock_lookup(*args, **kwargs))

    user_defined = sys.modules[f"{VARIABLES}.user_defined"]
    for variable in (user_defined.UserDefinedObjectVariable, user_defined.UserDefinedClassVariable):
        for name in CLASS_LOOKUPS:
            if name in vars(variable):
                unwrap_result(variable, name)

    def getattr_static(*args: Any) -> Any:
        return _method_as_seen_here(inspect.getattr_static(*args))

    utils = sys.modules["torch._dynamo.utils"]
    edits.redirect(utils.get_custom_getattr, {"inspect.getattr_static": getattr_static})

    super_variable = sys.modules[f"{VARIABLES}.misc"].SuperVariable
    stock_resolve = super_variable._resolved_getattr_and_source

    @edits.replace(super_variable, "_resolved_getattr_and_source")
    def resolve(*args: Any) -> Any:
        found, source = stock_resolve(*args)
        return _method_as_seen_here(found), source

    if hasattr(sys.modules["torch._dynamo.source"], "TypeDictSource"):
        _guard_methods_as_attributes(edits, user_defined.UserDefinedObjectVariable)


def _guard_methods_as_attributes(edits: Edits, variable: Any) -> None:
    """A guard on `Module.__dict__["__call__"]` meets the stand-in; one on `Module.__call__` doesn't."""
    sources, stock_walk = sys.modules["torch._dynamo.source"], variable.get_source_by_walking_mro

    @edits.replace(variable, "get_source_by_walking_mro")
    def walk(self: Any, *args: Any, **kwargs: Any) -> Any:
        source = stock_walk(self, *args, **kwargs)
        name, in_class_dict = getattr(source, "index", None), getattr(source, "base", None)
        if name in ("__call__", "__getattr__") and isinstance(in_class_dict, sources.TypeDictSource):
            owner = next(kind for kind in type(self.value).__mro__ if name in vars(kind))
            if owner is sys.modules["torch.nn"].Module:
                return sources.AttrSource(in_class_dict.base, name)
        return source


PATCH = Patch(
    "dynamo-sees-originals",
    [
        Target(f"{VARIABLES}.builder:VariableBuilder.__call__", "self, value"),
        Target(f"{VARIABLES}.misc:SuperVariable._resolved_getattr_and_source", "self, tx, name"),
        Target(f"{VARIABLES}.user_defined:UserDefinedObjectVariable._getattr_static", "self, name"),
        Target(
            f"{VARIABLES}.user_defined:UserDefinedObjectVariable.get_source_by_walking_mro",
            "self(, tx)?, name",
            since="2.9",
        ),
        Target(f"{VARIABLES}.builtin:BuiltinVariable"),
        Target(f"{VARIABLES}.lazy:LazyVariableTracker"),
        Target("torch._dynamo.trace_rules:_builtin_function_ids.lazy_initializer", ""),
        Target("torch._dynamo.utils:get_custom_getattr", "value, ignore_nn_module_getattr"),
        Target("torch._dynamo.guards:GuardBuilder.get_guard_manager", "self, guard"),
        Target("torch._dynamo.output_graph:OutputGraph.install_global_by_id", "self, prefix, value"),
        Target("torch.fx._symbolic_trace:_wrapped_fns_to_patch"),
    ],
    apply,
)
