"""Attention kernels against a float64 reference."""
