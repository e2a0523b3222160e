"""Answers what vLLM asks of NVML, and how many GPUs there are. Its own CUDA platform does the rest."""

from __future__ import annotations

from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.patching import after_import, replace, replace_present, returning


def simulate_device_queries() -> None:
    for owner, name in (
        (torch.cuda, "device_count"),
        (torch.cuda, "_device_count_nvml"),
        (torch.accelerator, "device_count"),
    ):
        replace(owner, name, lambda: DEVICE.visible_gpus())
    replace(torch.cuda, "_is_in_bad_fork", returning(False))  # unlike a real context, ours survives a fork
    after_import("vllm.utils.platform_utils", _ask_in_process)
    for name in ("vllm.third_party.pynvml", "pynvml"):
        after_import(name, _answer_nvml_queries)


def _ask_in_process(utilities: ModuleType) -> None:
    """vLLM reads device properties in a subprocess, to keep CUDA uninitialised; there is none to spoil."""

    def read(device: Any, names: list[str], init_cuda: bool = False) -> tuple[Any, ...]:
        return tuple(getattr(torch.cuda.get_device_properties(device), name) for name in names)

    replace(utilities, "cuda_get_device_properties", read)


def _answer_nvml_queries(nvml: Any) -> None:
    """Whatever is not answered here fails as it does before `nvmlInit`, so a real GPU stays hidden."""
    gpu = DEVICE.gpu

    def handle(index: int) -> int:
        if not 0 <= index < DEVICE.gpus:
            raise nvml.NVMLError(nvml.NVML_ERROR_INVALID_ARGUMENT)
        return index

    def memory(*_: Any, **__: Any) -> SimpleNamespace:
        total, used = gpu.memory_mib << 20, DEVICE.memory - DEVICE.free
        return SimpleNamespace(total=total, free=DEVICE.free, used=used, reserved=total - DEVICE.memory)

    peers = nvml.NVML_P2P_STATUS_OK if gpu.nvlink else nvml.NVML_P2P_STATUS_NOT_SUPPORTED
    replace_present(
        nvml,
        {
            "nvmlInit": returning(),
            "nvmlShutdown": returning(),
            "nvmlDeviceGetCount": lambda: DEVICE.gpus,
            "nvmlDeviceGetHandleByIndex": handle,
            "nvmlDeviceGetCudaComputeCapability": returning(gpu.capability),
            "nvmlDeviceGetName": returning(gpu.device_name),
            "nvmlDeviceGetUUID": lambda index: f"GPU-{index:08d}-0000-0000-0000-000000000000",
            "nvmlDeviceGetMemoryInfo": memory,
            "nvmlDeviceGetP2PStatus": returning(peers),
            "nvmlDeviceGetNumaNodeId": returning(0),
            "nvmlSystemGetConfComputeState": returning(SimpleNamespace(ccFeature=0)),
        },
    )
