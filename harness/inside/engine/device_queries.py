"""Answers what vLLM asks about the GPU, through NVML and torch. Its own CUDA platform does the rest."""

from __future__ import annotations

import os
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from vllm_harness.inside.engine.patching import after_import, replace, replace_present, returning
from vllm_harness.strategies.gpus import Gpu

NO_VIRTUAL_MEMORY = "the simulated GPU has no virtual memory management"


@dataclass
class Node:
    """The kind of GPU is fixed before vLLM is imported, which keeps some answers. Their number may change."""

    gpu: Gpu
    gpus: int = 8

    @property
    def memory(self) -> int:
        return self.gpu.memory_mib << 20

    def visible_gpus(self) -> int:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return min(self.gpus, len(visible.split(","))) if visible else self.gpus


def simulate_device_queries(node: Node) -> None:
    _answer_torch_queries(node)
    after_import("vllm.utils.vmm_driver", _lack_virtual_memory)
    for name in ("vllm.third_party.pynvml", "pynvml"):
        after_import(name, lambda nvml: _answer_nvml_queries(nvml, node))


def _lack_virtual_memory(driver: ModuleType) -> None:
    """vLLM would find that out for itself, and blame a missing symbol in a scratch file."""
    if hasattr(driver, "vmm_unavailable_reason"):
        replace(driver, "vmm_unavailable_reason", returning(NO_VIRTUAL_MEMORY))


def _answer_torch_queries(node: Node) -> None:
    gpu = node.gpu
    properties = SimpleNamespace(
        name=gpu.device_name,
        gcnArchName=gpu.device_name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=node.memory,
        multi_processor_count=gpu.multiprocessors,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=gpu.shared_memory,
        shared_memory_per_multiprocessor=gpu.shared_memory + 1024,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=32,
        L2_cache_size=48 << 20,
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid="00000000-0000-0000-0000-000000000000",
        pci_bus_id=0,
        pci_device_id=0,
        pci_domain_id=0,
    )
    for name, answer in {
        "is_available": True,
        "current_device": 0,
        "get_device_capability": gpu.capability,
        "get_device_name": gpu.device_name,
        "get_device_properties": properties,
        "is_bf16_supported": gpu.sm >= 80,
        "is_current_stream_capturing": False,
        "can_device_access_peer": gpu.nvlink,
    }.items():
        replace(torch.cuda, name, returning(answer))
    replace(torch.accelerator, "is_available", returning(True))
    replace_present(
        torch.accelerator, {"current_device_index": returning(0), "current_device_idx": returning(0)}
    )
    for owner, name in (
        (torch.cuda, "device_count"),
        (torch.cuda, "_device_count_nvml"),
        (torch.accelerator, "device_count"),
    ):
        replace(owner, name, lambda: node.visible_gpus())
    after_import("vllm.utils.platform_utils", _ask_in_process)


def _ask_in_process(utilities: ModuleType) -> None:
    """vLLM reads device properties in a subprocess, to keep CUDA uninitialised; there is none to spoil."""

    def read(device: Any, names: list[str], init_cuda: bool = False) -> tuple[Any, ...]:
        return tuple(getattr(torch.cuda.get_device_properties(device), name) for name in names)

    replace(utilities, "cuda_get_device_properties", read)


def _answer_nvml_queries(nvml: Any, node: Node) -> None:
    """Whatever is not answered here fails as it does before `nvmlInit`, so a real GPU stays hidden."""

    def handle(index: int) -> int:
        if not 0 <= index < node.gpus:
            raise nvml.NVMLError(nvml.NVML_ERROR_INVALID_ARGUMENT)
        return index

    peers = nvml.NVML_P2P_STATUS_OK if node.gpu.nvlink else nvml.NVML_P2P_STATUS_NOT_SUPPORTED
    replace_present(
        nvml,
        {
            "nvmlInit": returning(),
            "nvmlShutdown": returning(),
            "nvmlDeviceGetCount": lambda: node.gpus,
            "nvmlDeviceGetHandleByIndex": handle,
            "nvmlDeviceGetCudaComputeCapability": returning(node.gpu.capability),
            "nvmlDeviceGetName": returning(node.gpu.device_name),
            "nvmlDeviceGetUUID": lambda index: f"GPU-{index:08d}-0000-0000-0000-000000000000",
            "nvmlDeviceGetMemoryInfo": returning(
                SimpleNamespace(total=node.memory, free=node.memory, used=0)
            ),
            "nvmlDeviceGetP2PStatus": returning(peers),
            "nvmlDeviceGetNumaNodeId": returning(0),
            "nvmlSystemGetConfComputeState": returning(SimpleNamespace(ccFeature=0)),
        },
    )
