"""The watchers. They come after every patch, so their hooks are the innermost."""

from torchfix_fx.editing.declaration import Patch

_NEEDS = ("unseen-by-dynamo", "second-thread")
_SHARING = "watchers.shared_models"
WATCHERS = [
    Patch(name, "watchers", after=module, completed_by=_NEEDS, package="torchfix_fx.recording")
    for name, module in (
        ("watch-overlaps", "torch"),
        ("watch-traces", "torch"),
        ("watch-globals", "torch"),
        ("watch-blocks", "torch"),
        ("watch-compiles", "torch._dynamo"),
    )
]
WATCHERS += [
    Patch(
        name, "watchers", after=module, completed_by=_NEEDS, package="torchfix_fx.recording", table=_SHARING
    )
    for name, module in (
        ("watch-adapters", "peft.peft_model"),
        ("watch-tokenizers", "transformers.tokenization_utils_base"),
        ("watch-pipelines", "diffusers.pipelines.pipeline_utils"),
    )
]
