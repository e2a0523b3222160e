"""A released import path."""

from vllm_harness.strategies.speculative.case import Request, RunCase

__all__ = ["Request", "RunCase"]
