"""Turns the software GPU on, or does without it."""

from __future__ import annotations

import sys
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.inside.errors import vllm_folder
from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.runtime import load_cuda
from vllm_harness.strategies.gpus import Gpu


def use_real_gpu() -> None:
    import torch

    if not torch.cuda.device_count():  # which asks NVML, and so leaves CUDA to be started after the fork
        raise HarnessError("--device cuda needs a GPU, and the target's torch finds none")
    DEVICE.is_real = True


def plug_in(gpu: Gpu, *, launches: bool = True) -> None:
    """Before torch is imported, so that it links to our libraries. They also hide a real GPU.

    Without `launches`, Triton is only told which GPU there is, and its kernels are left to the caller.
    """
    if (folder := vllm_folder()) is None:
        raise HarnessError("it has no vLLM")
    assert "torch" not in sys.modules
    DEVICE.gpu = gpu
    load_cuda([*Path(folder).glob("*.so"), *Path(folder).glob("vllm_flash_attn/*.so")])
    from vllm_harness.inside.gpu.nccl import load_nccl

    load_nccl()
    from vllm_harness.inside.gpu import collectives, libraries, queries, toolchain
    from vllm_harness.inside.gpu.triton.launches import simulate_triton, simulate_triton_driver

    toolchain.simulate_toolchain()
    queries.simulate_device_queries()
    collectives.simulate_collectives()
    libraries.stand_in_for_compilers()
    simulate_triton_driver()
    if launches:
        simulate_triton()
