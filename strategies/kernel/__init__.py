"""Calls of attention kernels."""
