"""The watchers. They come after every patch, so their hooks are the innermost."""

from torchfix_fx.editing.declaration import Patch

_NEEDS = ("unseen-by-dynamo", "second-thread")
WATCHERS = [
    Patch(name, "watchers", after=module, completed_by=_NEEDS, package="torchfix_fx.recording")
    for name, module in (
        ("watch-overlaps", "torch"),
        ("watch-traces", "torch"),
        ("watch-globals", "torch"),
        ("watch-compiles", "torch._dynamo"),
    )
]
