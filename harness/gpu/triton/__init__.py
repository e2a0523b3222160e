"""Triton kernels: compiled for the simulated GPU, and run from the compiler's own IR as host code."""
