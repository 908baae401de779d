"""Compiling in the background. background_worker.py is the place to start."""
