"""A released import path."""

from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, DraftRow, VerifyCase

__all__ = ["DistributionCase", "DraftRow", "VerifyCase"]
