"""Selects, applies and reverts the patches, and tells their state."""

# Importing torch starts the engine, whose modules must not be half imported by then.
import torch  # noqa: F401
