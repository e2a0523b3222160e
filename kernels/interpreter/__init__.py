"""Triton's interpreter, made faithful to a GPU, bounds-checked and fast.

Call `install()` before importing any module that defines kernels. From then on every Triton kernel of the
process runs on CPU tensors, and none can be compiled.
"""

from vllm_harness.kernels.interpreter.errors import NotInterpretable, OutOfBounds
from vllm_harness.kernels.interpreter.launch import reversed_programs
from vllm_harness.kernels.interpreter.patches import install, installed
from vllm_harness.kernels.interpreter.selftest import self_test

__all__ = ["NotInterpretable", "OutOfBounds", "install", "installed", "reversed_programs", "self_test"]
