"""Speculative methods, the requests that they serve, and batches for the rejection sampler."""
