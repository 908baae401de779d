"""Backward passes and AOTAutograd."""
