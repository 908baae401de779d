"""The state of a calling thread that a compile depends on: what can be taken to another thread, and what can't."""

import sys
from contextlib import ExitStack
from typing import Any

import torch

from torchfix_fx.isolation import threads

# Loaded up to torch 2.11. From 2.12, settings are in context variables.
_LAYERS = "torchfix_fx.patches.config.layers"
ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


def _per_thread_values() -> list[tuple[Any, Any]]:
    """Dynamo's own, each as a setter and this thread's value."""
    utils, eval_frame = sys.modules["torch._dynamo.utils"], torch._C._dynamo.eval_frame
    accessors = [
        (utils, "_set_error_on_graph_break", "_get_error_on_graph_break"),
        (eval_frame, "set_eval_frame_isolate_recompiles_id", "get_eval_frame_isolate_recompiles_id"),
    ]
    return [(getattr(home, put), getattr(home, get)()) for home, put, get in accessors if hasattr(home, get)]


def _process_settings() -> object:
    """A `with` block sets these for the whole process, and may have ended by the time of the compile."""
    attention = [getattr(torch.backends.cuda, f"{kind}_sdp_enabled")() for kind in ATTENTION_KERNELS]
    default_device = getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None)
    return attention, default_device


class CallerState:
    def __init__(self) -> None:
        self.has_grad, self.is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self.autocast_dtypes = {device: torch.get_autocast_dtype(device) for device in _AUTOCAST_DEVICES}
        self.caches_casts = torch.is_autocast_cache_enabled()
        # These also say for which devices autocast is on.
        self.keys = (torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set())
        self.function_modes = torch.overrides._get_current_function_mode_stack()
        self.cuda_stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self.settings = sys.modules[_LAYERS].in_force() if _LAYERS in sys.modules else {}
        self.dynamo_values, self.process_settings = _per_thread_values(), _process_settings()
        self.guard = torch._C._dynamo.guards.GlobalStateGuard()

    def take_on(self, until_the_end: ExitStack) -> None:
        """For a thread that ends after this compile, so not all is put back."""
        until_the_end.enter_context(torch.inference_mode(self.is_inference))
        until_the_end.enter_context(torch._C._ForceDispatchKeyGuard(*self.keys))
        torch.set_grad_enabled(self.has_grad)
        for device, dtype in self.autocast_dtypes.items():
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self.caches_casts)
        if self.cuda_stream is not None:
            torch.cuda.set_device(self.cuda_stream.device)
            torch.cuda.set_stream(self.cuda_stream)
        if self.settings:
            until_the_end.enter_context(sys.modules[_LAYERS].Layer(self.settings))
        for setter, value in self.dynamo_values:
            setter(value)
        # A new thread learns the size of torch's thread pool at this call, and the guards test it.
        torch.get_num_threads()
        for mode in self.function_modes:
            torch._C._push_on_torch_function_stack(mode)
            until_the_end.callback(torch._C._pop_torch_function_stack)

    def holds_here(self) -> bool:
        return bool(self.guard.check()) and self.process_settings == _process_settings()


def obstacle(backend: object) -> str | None:
    """Why this thread's call can't run eagerly now and compiled later, if there is a reason."""
    dynamo = torch._dynamo.config
    keeps_modules_whole = torch.__version__ < "2.12" and not dynamo.inline_inbuilt_nn_modules
    if _uses_cuda_graphs(backend):
        return "it uses CUDA graphs"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    if _is_distributed():
        return "the ranks of a process group have to run the same code"
    if _may_be_replayed():
        return "it runs where a checkpoint may replay it, and has to run the same code then"
    if torch._C._len_torch_dispatch_stack() or torch._C._functorch.get_dynamic_layer_stack_depth():
        return "it is called under a dispatch mode or a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "it is called with forward-mode derivatives"
    if keeps_modules_whole or _option(backend, "freezing_discard_parameters"):
        return "with these settings a compile changes the model"
    if getattr(dynamo, "caching_precompile", False):
        return "caching_precompile is on"
    return "threads are greenlets" if threads.has_greenlets() else None


def _option(backend: object, name: str) -> object:
    """One of Inductor's, from `options=` and `mode=` or else from its settings."""
    options, settings = getattr(backend, "config", None), sys.modules.get("torch._inductor.config")
    return options.get(name, getattr(settings, name, None)) if type(options) is dict else None


def _uses_cuda_graphs(backend: object) -> bool:
    is_asked_for = (
        _option(backend, "triton.cudagraphs") or getattr(backend, "compiler_name", "") == "cudagraphs"
    )
    return bool(is_asked_for) and torch.cuda.is_initialized()


def _is_distributed() -> bool:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    is_in_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    return is_in_ddp or torch.distributed.get_world_size() > 1


def _may_be_replayed() -> bool:
    """A checkpoint runs its function under saved-tensor hooks or in an autograd.Function, and again in backward."""
    is_in_a_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_in_a_function or torch._C._current_graph_task_id() != -1:
        return True
    try:
        # Only its error tells that there are hooks.
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
