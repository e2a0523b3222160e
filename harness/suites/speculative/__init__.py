"""Speculative methods and the rejection sampler."""
