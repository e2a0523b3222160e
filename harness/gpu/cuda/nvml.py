"""A stand-in for NVML, through which vLLM detects its platform. It has only the functions that it answers."""

from __future__ import annotations

import ctypes

from vllm_harness.gpu.cuda import stand_ins
from vllm_harness.gpu.cuda.stand_ins import SUCCESS, Function, Native, low, put, put_text
from vllm_harness.gpu.device import DEVICE

_INVALID_ARGUMENT, _NOT_SUPPORTED, _PEERS_NOT_SUPPORTED = 2, 3, 5
_ERROR_TEXT = ctypes.create_string_buffer(b"the software GPU does not answer this")


def _open(index: int, answer: int) -> int:
    """A handle is the GPU's index plus one, since it must not be null."""
    put(answer, low(index) + 1, ctypes.c_void_p)
    return 0 if 0 <= low(index) < DEVICE.count else _INVALID_ARGUMENT


def _memory(answer: int, *names: str) -> None:
    total = DEVICE.gpu.memory_mib << 20
    sizes = {
        "total": total,
        "reserved": total - DEVICE.memory,
        "free": DEVICE.free,
        "used": DEVICE.memory - DEVICE.free,
    }
    for place, name in enumerate(names):
        put(answer + 8 * place, sizes[name], ctypes.c_uint64)


def load_nvml() -> None:
    gpu, zero, one = DEVICE.gpu, ctypes.c_int(0), ctypes.c_int(1)
    functions: dict[str, Function] = {
        **dict.fromkeys(("nvmlInit", "nvmlInit_v2", "nvmlInitWithFlags", "nvmlShutdown"), SUCCESS),
        "nvmlErrorString": Native(returns=ctypes.addressof(_ERROR_TEXT)),
        "nvmlDeviceGetCount_v2": lambda answer: put(answer, DEVICE.count),
        "nvmlDeviceGetHandleByIndex_v2": _open,
        "nvmlDeviceGetIndex": lambda handle, answer: put(answer, handle - 1),
        "nvmlDeviceGetCudaComputeCapability": Native(dict(enumerate(map(ctypes.c_int, gpu.capability), 1))),
        "nvmlDeviceGetName": lambda _handle, answer: put_text(answer, gpu.device_name),
        "nvmlDeviceGetUUID": lambda handle, answer: put_text(
            answer, f"GPU-{handle - 1:08d}-0000-0000-0000-000000000000"
        ),
        "nvmlDeviceGetMemoryInfo": lambda _handle, answer: _memory(answer, "total", "free", "used"),
        "nvmlDeviceGetMemoryInfo_v2": lambda _, answer: _memory(
            answer + 8, "total", "reserved", "free", "used"
        ),
        "nvmlDeviceGetP2PStatus": Native({3: ctypes.c_int(0 if gpu.nvlink else _PEERS_NOT_SUPPORTED)}),
        "nvmlDeviceGetNvLinkCapability": Native({3: one}) if gpu.nvlink else Native(returns=_NOT_SUPPORTED),
        "nvmlDeviceGetNvLinkState": Native({2: one}) if gpu.nvlink else Native(returns=_NOT_SUPPORTED),
        "nvmlDeviceGetNumaNodeId": Native({1: zero}),
        **dict.fromkeys(("nvmlSystemGetConfComputeState", "nvmlSystemGetConfComputeSettings"), SUCCESS),
        # torch insists on these.
        "nvmlDeviceGetHandleByPciBusId_v2": Native({1: ctypes.c_int64(1)}),
        "nvmlDeviceGetComputeRunningProcesses": Native({1: zero}),
        **dict.fromkeys(
            (
                *("nvmlDeviceGetNvLinkRemoteDeviceType", "nvmlDeviceGetNvLinkRemotePciInfo_v2"),
                *("nvmlDeviceGetGpuFabricInfoV", "nvmlSystemGetCudaDriverVersion_v2"),
            ),
            Native(returns=_NOT_SUPPORTED),
        ),
    }
    stand_ins.load("libnvidia-ml.so.1", functions, functions.get)
