"""Watches what a program's threads do to each other, and reports it. Only the watchers import torch."""
