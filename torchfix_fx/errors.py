"""The package's exceptions."""


class PatchError(RuntimeError):
    """A patch could not be applied, or torch is too busy to be changed."""

    __module__ = "torchfix_fx"  # Its public name, for tracebacks and pickles.


class StandDown(Exception):
    """This torch is not as a patch expects it, so the patch must leave it alone."""
