"""Compiles and compiled calls."""
