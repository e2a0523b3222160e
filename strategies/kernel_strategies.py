"""A released import path."""

from vllm_harness.strategies.kernel.strategies import kernel_cases

__all__ = ["kernel_cases"]
