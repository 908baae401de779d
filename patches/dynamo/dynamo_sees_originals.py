"""Keeps another thread's trace or export out of Dynamo's graphs and guards.

Symptom: a compiled function that uses math.sqrt, max or an fx.wrap function recompiles, or its compile
    fails, while another thread traces or exports.
Cause: Dynamo guards on the identity of those functions, and reads nn.Module's methods from the class dict.
Upstream: no report known.
Remove: with fx-hooks, export-builtins and aot-switches, whose dispatchers it looks through.

Sources and guards stay as torch makes them. A guard only looks through a dispatcher before it tests the value.
"""

import builtins
import inspect
import math
import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation.dispatchers import Dispatcher, original_of, resolve

VARIABLES, GUARDS = "torch._dynamo.variables", "torch._dynamo.guards"
CLASS_LOOKUPS = ("_getattr_static", "lookup_class_mro_attr", "lookup_cls_mro_attr")


def apply(edits: Edits) -> None:
    _build_from_originals(edits)
    _guard_through_dispatchers(edits)
    _know_max_and_min(edits)
    _look_through_methods(edits)


def _build_from_originals(edits: Edits) -> None:
    builder = sys.modules[f"{VARIABLES}.builder"]
    stock_build, stock_create = builder.VariableBuilder.__call__, builder.SourcelessBuilder.create

    @edits.replace(builder.VariableBuilder, "__call__")
    def build(self: object, value: object) -> object:
        return stock_build(self, resolve(value))

    @edits.replace(builder.SourcelessBuilder, "create")
    def create(tx: object, value: object) -> object:
        return stock_create(tx, resolve(value))


def _guard_through_dispatchers(edits: Edits) -> None:
    guards, fx = sys.modules[GUARDS], sys.modules["torch.fx._symbolic_trace"]
    stock_get, stock_manager = guards.GuardBuilder.get, guards.GuardBuilder.get_guard_manager_from_source
    methods = (vars(torch.nn.Module)[name] for name in ("__call__", "__getattr__"))
    usual = [*filter(callable, vars(math).values()), *methods, builtins.max, builtins.min, torch.linspace]
    usual_ids = {id(original_of(function)) for function in usual}

    def may_be_overridden(builder: object, value: object) -> bool:
        if type(value) not in (FunctionType, BuiltinFunctionType):
            return type(value) is Dispatcher
        if "_overridable_ids" not in vars(builder):  # Just once, since graphs add to FX's list for good.
            wrapped = (scope.get(name) for (_, name), scope in fx._wrapped_fns_to_patch.copy().items())
            vars(builder)["_overridable_ids"] = usual_ids | {id(original_of(each)) for each in wrapped}
        return id(value) in vars(builder)["_overridable_ids"]

    def name_of(source: Any) -> str:
        name = getattr(source, "name", source)  # The name itself, a method or a property, by release.
        return str(name() if callable(name) else name)

    @edits.replace(guards.GuardBuilder, "get")
    def get(self: Any, source: Any, *args: Any, **kwargs: Any) -> object:
        value = stock_get(self, source, *args, **kwargs)
        if may_be_overridden(self, value):
            vars(self).setdefault("_overridable", {})[name_of(source)] = resolve(value)
        return resolve(value)

    @edits.replace(guards.GuardBuilder, "get_guard_manager_from_source")
    def get_manager(self: Any, source: Any) -> Any:
        overridable, name = vars(self).get("_overridable"), name_of(source)
        if not overridable or name not in overridable:
            return stock_manager(self, source)
        kind = guards.GuardManagerType.GUARD_MANAGER
        options = {"source": name, "example_value": overridable[name], "guard_manager_enum": kind}
        if isinstance(overridable[name], BuiltinFunctionType) and hasattr(source, "member"):
            base = name_of(source.base)
            if self.get(source.base if hasattr(source, "get_value") else base) is math:
                if source.member == "pow":  # Export's own gives other values, so the guard has to notice it.
                    return stock_manager(self, source)
                # math's dict never holds a dispatcher, nor the hook that a trace's helper gets.
                functions = stock_manager(self, source.base).get_generic_dict_manager(
                    f"{base}.__dict__", None, kind
                )
                return functions.dict_getitem_manager(key=source.member, **options)
        return stock_manager(self, source).lambda_manager(python_lambda=resolve, **options)


def _know_max_and_min(edits: Edits) -> None:
    """Dynamo tells max from min by comparing with the builtins, so it would mistake one for the other."""
    for module in (f"{VARIABLES}.builtin", f"{VARIABLES}.lazy"):
        for name in ("max", "min"):
            edits.set(sys.modules[module], name, original_of(getattr(builtins, name)))

    def original_builtins() -> list[tuple[str, object]]:
        return [(name, original_of(value)) for name, value in vars(builtins).copy().items()]

    list_builtins = sys.modules["torch._dynamo.trace_rules"]._builtin_function_ids.lazy_initializer
    edits.redirect(list_builtins, {"builtins.__dict__.items": original_builtins})


def _look_through_methods(edits: Edits) -> None:
    """These lookups read a class's dict, and so get past the dispatcher's own __get__."""

    def look_through_result(owner: type, name: str) -> None:
        stock_lookup = getattr(owner, name)

        @edits.replace(owner, name)
        def lookup(*args: Any, **kwargs: Any) -> object:
            return resolve(stock_lookup(*args, **kwargs))

    user_defined = sys.modules[f"{VARIABLES}.user_defined"]
    for variable in (user_defined.UserDefinedObjectVariable, user_defined.UserDefinedClassVariable):
        for name in CLASS_LOOKUPS:
            if name in vars(variable):
                look_through_result(variable, name)

    def getattr_static(*args: Any) -> object:
        return resolve(inspect.getattr_static(*args))

    utils = sys.modules["torch._dynamo.utils"]
    edits.redirect(utils.get_custom_getattr, {"inspect.getattr_static": getattr_static})

    super_variable = sys.modules[f"{VARIABLES}.misc"].SuperVariable
    stock_resolve = super_variable._resolved_getattr_and_source

    @edits.replace(super_variable, "_resolved_getattr_and_source")
    def look_up_in_super(*args: Any) -> tuple[object, object]:
        found, source = stock_resolve(*args)
        return resolve(found), source


TARGETS = [
    Target(f"{VARIABLES}.builder:VariableBuilder.__call__", "self, value"),
    Target(f"{VARIABLES}.builder:SourcelessBuilder.create", "tx, value"),
    Target(f"{VARIABLES}.misc:SuperVariable._resolved_getattr_and_source", "self, tx, name"),
    Target(f"{VARIABLES}.user_defined:UserDefinedObjectVariable._getattr_static", "self, name"),
    Target(f"{VARIABLES}.builtin:BuiltinVariable"),
    Target(f"{VARIABLES}.lazy:LazyVariableTracker"),
    Target("torch._dynamo.trace_rules:_builtin_function_ids.lazy_initializer", ""),
    Target("torch._dynamo.utils:get_custom_getattr", "value, ignore_nn_module_getattr"),
    Target("torch.fx._symbolic_trace:_wrapped_fns_to_patch"),
    Target(f"{GUARDS}:GuardBuilder.get", "self, (name|guard_or_source)(, closure_vars)?"),
    Target(f"{GUARDS}:GuardBuilder.get_guard_manager_from_source", "self, source"),
]
