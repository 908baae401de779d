"""Runs the scenarios and the stress test, on stock torch and on patched torch."""
