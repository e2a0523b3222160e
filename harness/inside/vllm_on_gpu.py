"""Installs the software GPU for the target's vLLM. Workers and `exec` both start here."""

from __future__ import annotations

import functools
import importlib.metadata
import os
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.gpu import SoftwareGpu, install
from vllm_harness.gpu.errors import CannotInstall
from vllm_harness.gpu.models import Gpu
from vllm_harness.gpu.patching import after_import, replace, returning
from vllm_harness.inside.errors import vllm_folder, vllm_path

# Kernels in vLLM that CuTe DSL would build, by the name of their reference: the module, and the function.
ENTRY_POINTS = {
    "the skinny product": (
        "vllm.model_executor.kernels.linear.cute_dsl.skinny_gemm",
        "ShapeDynamicSkinnyGemm.__call__",
    ),
    "FlashAttention 4": ("vllm.vllm_flash_attn.cute.interface", "_flash_attn_fwd"),
    "the bfloat16 router product": ("vllm.model_executor.kernels.linear.cute_dsl.ll_bf16", "ll_bf16_gemm"),
    "the float32 router product": (
        "vllm.model_executor.kernels.linear.cute_dsl.ll_fp32w",
        "LLFp32WGemm.__call__",
    ),
    "the router product in thirds": (
        "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90",
        "Sm90BF16x3RouterGemmKernel.__call__",
    ),
}
_COMMUNICATORS = "vllm.distributed.device_communicators"
# Each maps the other GPUs' memory, to reduce faster than NCCL. vLLM falls back to NCCL without them.
_SHORTCUTS = {
    "custom_all_reduce": "CustomAllreduce",
    "symm_mem": "SymmMemCommunicator",
    "flashinfer_all_reduce": "FlashInferAllReduce",
    "flashinfer_pcie_ipc_all_reduce": "FlashInferPcieIpcAllReduce",
}


def install_for_vllm(model: Gpu, folder: Path, *, count: int, runs_triton: bool = True) -> SoftwareGpu:
    """Call this before torch is imported."""
    if (package := vllm_folder()) is None:
        raise HarnessError("it has no vLLM")
    try:
        gpu = install(
            model,
            folder=folder,
            count=count,
            extensions=[*Path(package).glob("*.so"), *Path(package).glob("vllm_flash_attn/*.so")],
            release=next((found.version for found in importlib.metadata.distributions(name="vllm")), ""),
            name_of_file=vllm_path,
            runs_triton=runs_triton,
        )
    except CannotInstall as error:
        raise HarnessError(str(error)) from None
    for reference, (module, function) in ENTRY_POINTS.items():
        after_import(module, functools.partial(_hook_entry_point, reference, function))
    after_import("vllm.v1.attention.ops.cp_common", _exchange_through_nccl)
    for module, name in _SHORTCUTS.items():
        after_import(f"{_COMMUNICATORS}.{module}", functools.partial(_leave_unopened, gpu, name))
    return gpu


def install_in_worker(model: Gpu, *, count: int, runs_triton: bool = True) -> SoftwareGpu:
    """Install it as a worker needs it: thrifty with the host's memory, and with no other processes."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it was there to hide a real GPU, as ours now does
    gpu = install_for_vllm(model, Path.cwd(), count=count, runs_triton=runs_triton)
    from vllm_harness.gpu.thrift import allocate_lazily_on_the_host  # only now, since these import torch
    from vllm_harness.inside.simulated_ranks import simulate_ranks

    allocate_lazily_on_the_host()
    simulate_ranks(gpu)
    after_import("vllm.utils.platform_utils", _ask_in_process)
    return gpu


def _hook_entry_point(reference: str, function: str, module: Any) -> None:
    from vllm_harness.gpu.references.entry_points import hook_function

    hook_function(reference, function, module)


def _ask_in_process(utilities: Any) -> None:
    """vLLM reads device properties in a subprocess, to keep CUDA uninitialised; there is none to spoil."""
    import torch

    def read(device: Any, names: list[str], init_cuda: bool = False) -> tuple[Any, ...]:
        return tuple(getattr(torch.cuda.get_device_properties(device), name) for name in names)

    replace(utilities, "cuda_get_device_properties", read)


def _exchange_through_nccl(module: Any) -> None:
    """As vLLM does on a machine whose GPUs cannot map each other's memory."""
    if hasattr(module, "direct_cp_enabled"):
        replace(module, "direct_cp_enabled", returning(False))


def _leave_unopened(gpu: SoftwareGpu, name: str, module: Any) -> None:
    def unopened(self: Any, *_: Any, **__: Any) -> None:
        self.available, self.disabled, self._ptr = False, True, 0
        gpu.log.not_run.add("all-reduce through peer memory (NCCL took its place)")

    replace(getattr(module, name), "__init__", unopened)
