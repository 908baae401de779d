"""Patterns for the faults that several scenarios have on stock torch. A bare `assert` shows as "in FUNCTION"."""

FX_FLAG = "FX to symbolically trace"
# A trace's hooks reach another thread, or two traces put back each other's.
FX_HOOKS = "not installed as a submodule|CURRENT_PATCHER|in _new_patcher|'NoneType'|got a Proxy"
FX_STATE = f"{FX_FLAG}|{FX_HOOKS}"
# Another thread's trace or export gets into a compile.
SPOILT_COMPILE = f"{FX_STATE}|BackendCompilerFailed|marked as skipped|Guard failed on the same frame"
COMPILE_METRICS = "have already been set in the current context|Previous Traceback|one record of metrics"
EXPORT_STATE = "_EXPORT_MODULE_HIERARCHY|in _get_module_call_graph|pop empty mode stack|_(in|out)_spec"
COUNTS = r"\d+ compiles and \d+ compiled runs, not"  # It ran eagerly, or was compiled again.
WRONG_VALUES = "wrong values"
HANG = "hung"
CRASH = "crashed with"
NO_GRAPH_TREES = "in get_obj|TLS|tree_manager"  # Only the thread that imported them has them.
CAPTURE = "[Cc]aptur|already recording"
