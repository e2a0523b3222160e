"""Allocation of the GPU's memory, and of pinned memory on the host."""

from __future__ import annotations

import bisect
import ctypes

from vllm_harness.gpu import memory
from vllm_harness.gpu.cuda import status, unmapped
from vllm_harness.gpu.cuda.properties import current_device
from vllm_harness.gpu.cuda.stand_ins import Function, Native, put
from vllm_harness.gpu.cuda.streams import new_handle, refuse_if_capturing
from vllm_harness.gpu.device import DEVICE

_POINTER = ctypes.c_void_p
_sizes: dict[int, int] = {}  # of what counts against the GPU's memory, by address or handle
_pinned: list[tuple[int, int]] = []  # starts and ends, in order


def is_pinned(address: int) -> bool:
    place = bisect.bisect(_pinned, (address + 1, 0))
    return bool(place) and address < _pinned[place - 1][1]


def _pin(address: int, size: int) -> None:
    bisect.insort(_pinned, (address, address + size))


def _counted(answer: int, size: int, key: int) -> int:
    if size > DEVICE.free and DEVICE.mode != "allocations":
        return status.OUT_OF_MEMORY
    _sizes[key] = size
    DEVICE.allocated += size
    put(answer, key, _POINTER)
    return 0


def _allocate(answer: int, size: int) -> int:
    if size > memory.SIZE // 4 or _counted(answer, size, memory.take(size)):
        return status.failed(status.OUT_OF_MEMORY)
    return 0


def _allocate_at_once(answer: int, size: int) -> int:
    return refuse_if_capturing() or _allocate(answer, size)


def _release(key: int) -> None:
    DEVICE.allocated -= _sizes.pop(key, 0)


def _free(address: int) -> None:
    memory.clear(address, _sizes.get(address, 0))
    _release(address)


def _allocate_pinned(answer: int, size: int) -> None:
    put(answer, address := memory.take(size), _POINTER)
    _pin(address, size)


def _describe_pointer(answer: int, address: int) -> None:
    kind = 1 if is_pinned(address) else 2 if memory.holds(address) else 0
    put(answer, kind)
    put(answer + 4, current_device.value)
    for offset, has_it in ((8, kind), (16, kind != 2)):
        put(answer + offset, address if has_it else 0, _POINTER)


def _memory_info(free: int, total: int) -> None:
    put(free, DEVICE.free, ctypes.c_size_t)
    put(total, DEVICE.memory, ctypes.c_size_t)


def _reserve(answer: int, size: int) -> None:
    put(answer, address := memory.take(size), _POINTER)
    unmapped.unmap(address, size)


FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(("cudaMalloc", "cuMemAlloc"), _allocate_at_once),
    **dict.fromkeys(("cudaFree", "cudaFreeAsync", "cuMemFree"), _free),
    **dict.fromkeys(("cudaHostAlloc", "cudaMallocHost", "cuMemHostAlloc"), _allocate_pinned),
    **dict.fromkeys(("cudaHostRegister", "cuMemHostRegister"), _pin),
    **dict.fromkeys(
        ("cudaHostGetDevicePointer", "cuMemHostGetDevicePointer"),
        lambda answer, address: put(answer, address, _POINTER),
    ),
    **dict.fromkeys(("cudaMemGetInfo", "cuMemGetInfo"), _memory_info),
    "cudaMallocAsync": _allocate,
    "cudaPointerGetAttributes": _describe_pointer,
    "cuMemGetAllocationGranularity": Native({0: ctypes.c_int64(memory.GRANULE)}),
    "cuMemAddressReserve": _reserve,
    "cuMemCreate": lambda answer, size: _counted(answer, size, new_handle(0)),
    "cuMemRelease": _release,
    "cuMemMap": unmapped.map_in,
    "cuMemUnmap": unmapped.unmap,
}
