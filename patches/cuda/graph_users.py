"""What the patches for CUDA graphs know about the threads that run them."""

from torchfix_fx.native import ThreadLocal, mutex

# True while `cuda-graphs` is applied. The patches that make do without it then change nothing.
each_has_its_own = False


class FirstUser(ThreadLocal):
    """The first thread to run a graph. No other takes its place when it ends: its outputs may still be in use."""

    __slots__ = ("is_taken",)  # All threads share a slot.
    is_here = False

    def claim(self) -> bool:
        """Whether the calling thread is the first, or has just become it."""
        with mutex:
            if not hasattr(self, "is_taken"):
                self.is_taken = self.is_here = True
        return self.is_here
