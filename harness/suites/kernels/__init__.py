"""Triton kernels against references."""
