"""Runs traces on vLLM's engine core, over a worker that only keeps a shadow of the cache."""
