"""Kernels, their inputs, and what stands in for a GPU."""
