"""Regressions that stay fixed. The files themselves are in the package `golden`."""
