"""The patches, one to a module, in the order in which they are applied."""

from importlib import import_module

from torchfix_fx.patch import Patch

_MODULES = """
    import_order autograd_thread fx_tracing_flag compiling_flags fx_hooks fx_constant_names dynamo_sees_originals
    make_fx_state node_metadata dispatch_state dispatch_cache graph_module_state aot_switches
    export_state export_builtins export_load export_save export_compile_lock export_keeps_caches export_own_code
    operator_kernels config_patch config_in_pools config_from_main
    global_settings random_streams compile_once backward_once compile_metrics
    external_objects call_flags fullgraph_count fork_child switch_interval
    fake_device_guard cuda_graphs transformers_flex_cache
"""

PATCHES: list[Patch]


def __getattr__(name: str) -> list[Patch]:
    if name != "PATCHES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = patches = [import_module(f"{__name__}.{module}").PATCH for module in _MODULES.split()]
    return patches


# Importing torch starts the engine, which asks for PATCHES. No patch module may be half imported by then.
import_module("torch")
