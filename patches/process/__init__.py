"""Imports, forks and the GIL."""
