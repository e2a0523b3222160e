"""The platform that vLLM's kernel launchers see. They size their tiles by it."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from vllm_harness.errors import HarnessError
from vllm_harness.inside.engine.device_queries import Node, simulate_device_queries
from vllm_harness.inside.engine.driver import load_stand_in_driver
from vllm_harness.inside.engine.patching import after_import, replace, returning
from vllm_harness.inside.engine.triton_launches import simulate_triton_driver
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS

_SLOW_IMPORTS = ("vllm.v1.attention.backends.triton_attn", "vllm.v1.attention.backends.mla.triton_mla")


def simulate_gpu() -> None:
    """vLLM's own CUDA platform then answers as on the default GPU, while tensors stay on the CPU."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise HarnessError("it has no vLLM")
    gpu = GPUS[DEFAULT_GPU]
    load_stand_in_driver(Path(spec.origin).parent)
    simulate_device_queries(Node(gpu))
    simulate_triton_driver(gpu)
    # These two ask the CUDA runtime.
    query = "get_max_shared_memory_per_block_device_attribute"
    after_import(
        "vllm._custom_ops", lambda operations: replace(operations, query, returning(gpu.shared_memory))
    )
    after_import(
        "vllm.utils.platform_utils",
        lambda utilities: replace(utilities, "is_pin_memory_available", returning(False)),
    )


def preload_kernels() -> None:
    """So that children share the imports. If one fails, the cases that need it meet that failure themselves."""
    importlib.import_module("vllm.platforms")
    for module in _SLOW_IMPORTS:
        with contextlib.suppress(Exception):
            importlib.import_module(module)


@contextlib.contextmanager
def without_rocm_kernels() -> Iterator[None]:
    """Stands in for an AMD GPU that lacks ROCm's own paged attention, so that the Triton kernel runs.

    Chunked prefill asks vLLM's ROCm platform, which cannot be imported on another GPU.
    """
    from vllm.platforms import current_platform

    if current_platform.is_rocm():
        yield
        return
    rocm = sys.modules["vllm.platforms.rocm"] = ModuleType("vllm.platforms.rocm")
    vars(rocm).update(use_rocm_custom_paged_attention=returning(False), on_rdna=returning(False))
    try:
        yield
    finally:
        del sys.modules[rocm.__name__]
