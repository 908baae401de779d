"""The patches, a folder to a subject. catalogue.py lists them."""

# Importing torch starts the engine, which loads patches. None of them may be half imported by then.
import torch  # noqa: F401
