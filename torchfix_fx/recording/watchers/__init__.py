"""Patches that change nothing, and only tell what happens. They are applied while a program is watched."""
