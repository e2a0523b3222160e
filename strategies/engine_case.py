"""A released import path."""

from vllm_harness.strategies.engine.case import EngineCase

__all__ = ["EngineCase"]
