"""For each built-in kernel, a function that calls it on a Batch as vLLM's own callers do.

They import the kernel when called, and find what a release's version of it takes by looking at it.
"""
