"""Keeps one device's CUDA graph captures apart from the calls that would ruin them."""

from torchfix_fx.editing import AroundHook, HookRun, context
from torchfix_fx.isolation import blocks, lock_order
from torchfix_fx.isolation.locks import Lock


class CaptureLock:
    def __init__(self) -> None:
        self._recording, self._capture = Lock(lock_order.CUDA_RECORDING), Lock(lock_order.CUDA_CAPTURE)

    def recording(self) -> HookRun:
        """Warm-ups and captures share a stream, so they take turns."""
        return self._recording.hold()

    def shared(self) -> HookRun:
        """Make a device-wide call, once no other thread is capturing."""
        return self._capture.hold(share="device-wide calls")

    @context
    def exclusive(self) -> AroundHook:
        """Capture, once other threads' device-wide calls have ended."""
        with self.recording(), self._capture.hold():
            yield

    def is_capturing_here(self) -> bool:
        hold = blocks.own(self._capture)
        return hold is not None and hold.claim.share is None


by_device: dict[int, CaptureLock] = {}


def capture_lock(device: int) -> CaptureLock:
    return by_device.get(device) or by_device.setdefault(device, CaptureLock())
