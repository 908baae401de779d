"""Libraries that are built on torch."""
