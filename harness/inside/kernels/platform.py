"""The platform that vLLM's kernel launchers see. They size their tiles by it."""

from __future__ import annotations

import importlib
import importlib.util
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.inside.engine.device_queries import Node, simulate_device_queries
from vllm_harness.inside.engine.driver import load_stand_in_driver
from vllm_harness.inside.engine.triton_launches import simulate_triton_driver
from vllm_harness.inside.gpu.patching import after_import, replace, returning
from vllm_harness.inside.gpu.toolchain import simulate_toolchain
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS


def simulate_gpu() -> None:
    """vLLM's own CUDA platform then answers as on the default GPU, while tensors stay on the CPU."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise HarnessError("it has no vLLM")
    gpu = GPUS[DEFAULT_GPU]
    load_stand_in_driver(Path(spec.origin).parent)
    simulate_toolchain()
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
