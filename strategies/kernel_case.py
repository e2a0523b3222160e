"""A released import path."""

from vllm_harness.strategies.kernel.case import KernelCase, Request

__all__ = ["KernelCase", "Request"]
