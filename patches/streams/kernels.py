"""Makes ATen's random operators draw from the current stream.

Each gets a Python kernel at the dispatch key BackendSelect. That is below autograd, vmap, tracing and dispatch modes,
and in no guard. An operator that takes a generator is handed the stream's. For a fused CUDA operator, which takes
none, torch's own generator is given the stream's state while the operator is launched.

Guarantees: in a stream of its own, a draw that this can't cover logs a warning.
Assumes: a composite operator draws by calling others through the dispatcher, which a test checks for each.
    Registering is safe beside running threads: they skip this key until its kernel is in the table.
Locks: a device's generator lock, across each launch that may use torch's own generator of that device.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from torchfix_fx.editing import faults
from torchfix_fx.isolation.lock_order import cuda_generator_locks
from torchfix_fx.log import warn_once
from torchfix_fx.patches.streams.direct_draws import on_cuda, on_the_cpu
from torchfix_fx.patches.streams.stream import SHARED, current

KEY = torch._C.DispatchKey
CPU, BELOW = KEY.CPU, torch._C._dispatch_keyset_full_after(KEY.BackendSelect)
_DEFAULT_CPU_GENERATOR = torch.default_generator._cdata


def warn_of_uncovered(what: str) -> None:
    warn_once(
        f"{what} doesn't draw from the random stream of its block or thread. See docs/random-streams.md."
    )


def random_operators() -> Iterator[Any]:
    """Those that draw by themselves."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and (has_kernel(name, "CPU") or has_kernel(name, "CUDA")):
            base, _, overload = name.partition(".")
            tags = torch._C._get_operation_overload(base, overload)[2]
            takes_generator = "Generator" in str(torch._C._get_schema(base, overload))
            if takes_generator or torch.Tag.nondeterministic_seeded in tags:
                yield getattr(getattr(torch.ops.aten, base.removeprefix("aten::")), overload or "default")


def register(library: Any) -> None:
    for operator in random_operators():
        kernel = Kernel(operator)
        if not operator.has_kernel_for_dispatch_key(KEY.BackendSelect):
            library.impl(operator, kernel.run, "BackendSelect", with_keyset=True)
        elif kernel.takes_generator:  # torch's own such kernels are for operators that are given a seed.
            warn_of_uncovered(f"{operator}, which another library has given a kernel,")


class Kernel:
    def __init__(self, operator: Any) -> None:
        parameters = operator._schema.arguments
        self.redispatch = operator._handle.redispatch_boxed
        self.places = {each.name: place for place, each in enumerate(parameters)}
        self.first_tensor = next((each.name for each in parameters if str(each.type) == "Tensor"), "")
        self.takes_generator = "generator" in self.places
        self.is_attention, self.is_recurrent = "dropout_p" in self.places, "_rnn" in operator.name()

    def run(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys, stream, cuda_device = keys & BELOW, SHARED, None
        try:
            stream = current()
            if keys.highestPriorityTypeId() != CPU:
                cuda_device = self._cuda_device(stream, args, kwargs)
            elif stream is not SHARED and self.takes_generator:
                args = self._hand_over(stream.cpu, _DEFAULT_CPU_GENERATOR, args, kwargs)
        except Exception as fault:
            if not faults.contain("own-streams", fault):
                raise
        if cuda_device is not None:
            return self._run_on_cuda(stream, cuda_device, keys, args, kwargs)
        if stream is SHARED:
            return on_the_cpu(self.redispatch, keys, *args, **kwargs)
        return self.redispatch(keys, *args, **kwargs)

    def _given(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        place = self.places[name]
        return args[place] if place < len(args) else kwargs.get(name)

    def _hand_over(self, generator: Any, default: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Unless the program has given its own. torch's default one isn't: `random_split`, for one, passes it."""
        place, given = self.places["generator"], self._given("generator", args, kwargs)
        if given is not None and given._cdata != default:
            return args
        if place < len(args):
            return (*args[:place], generator, *args[place + 1 :])
        kwargs["generator"] = generator
        return args

    def _cuda_device(self, stream: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        """The device whose generator it may use."""
        if self.is_attention and not self._given("dropout_p", args, kwargs):
            return None
        tensor = self._given(self.first_tensor, args, kwargs)
        if not tensor.is_cuda:
            if stream is not SHARED and not (tensor.is_cpu or tensor.is_meta):
                warn_of_uncovered(f"An operator on {tensor.device.type}")
            return None
        if self.is_recurrent and stream is not SHARED:
            given = dict(zip(self.places, args, strict=False), **kwargs)
            if given.get("dropout") and given.get("train"):
                warn_of_uncovered("The dropout between the layers of a recurrent module on a GPU")
        return int(tensor.get_device())

    def _run_on_cuda(self, stream: Any, device: int, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A graph is tied to torch's own generator. own_streams.py gives that the stream's state for a replay.
        if stream is SHARED or torch._C._cuda_isCurrentStreamCapturing():
            return on_cuda(device, self.redispatch, keys, *args, **kwargs)
        own, default = stream[device], torch.cuda.default_generators[device]
        if self.takes_generator:
            args = self._hand_over(own, default._cdata, args, kwargs)
            return self.redispatch(keys, *args, **kwargs)
        with cuda_generator_locks[device]:
            shared_state = default.graphsafe_get_state()
            try:
                default.graphsafe_set_state(own)
                return self.redispatch(keys, *args, **kwargs)
            finally:
                default.graphsafe_set_state(shared_state)
