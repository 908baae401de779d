"""CUDA graphs and devices."""
