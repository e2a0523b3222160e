"""What CUDA says about the GPU and its kernels."""

from __future__ import annotations

import ctypes

from vllm_harness.gpu import memory
from vllm_harness.gpu.cuda import headers
from vllm_harness.gpu.cuda.stand_ins import Function, Native, low, put, put_text
from vllm_harness.gpu.device import DEVICE

MOST_DEVICES = 16  # torch's own limit; how many there are is answered above it
MOST_BLOCKS, MOST_THREADS = (2**31 - 1, 65535, 65535), 1024
current_device = ctypes.c_int()


def _attributes() -> dict[str, int]:
    gpu = DEVICE.gpu
    present = (
        "UnifiedAddressing CanMapHostMemory CooperativeLaunch HostRegisterSupported MemoryPoolsSupported"
    )
    return dict.fromkeys(present.split(), 1) | {
        "ComputeCapabilityMajor": gpu.capability[0],
        "ComputeCapabilityMinor": gpu.capability[1],
        "MultiProcessorCount": gpu.multiprocessors,
        "WarpSize": 32,
        "MaxThreadsPerBlock": MOST_THREADS,
        "MaxThreadsPerMultiProcessor": {75: 1024, 80: 2048, 90: 2048, 100: 2048}.get(gpu.sm, 1536),
        "MaxBlocksPerMultiprocessor": 32,
        "MaxSharedMemoryPerBlock": 48 << 10,
        "MaxSharedMemoryPerBlockOptin": gpu.shared_memory,
        "MaxSharedMemoryPerMultiprocessor": gpu.shared_memory + (1024 if gpu.sm >= 80 else 0),
        "MaxRegistersPerBlock": 65536,
        "MaxRegistersPerMultiprocessor": 65536,
        "L2CacheSize": 48 << 20,
        "ClockRate": 1_500_000,
        "ClusterLaunch": int(gpu.sm >= 90),
        **dict(zip(("MaxBlockDimX", "MaxBlockDimY", "MaxBlockDimZ"), (1024, 1024, 64), strict=True)),
        **dict(zip(("MaxGridDimX", "MaxGridDimY", "MaxGridDimZ"), MOST_BLOCKS, strict=True)),
    }


def _device_attribute() -> Function:
    numbers = headers.attribute_numbers()
    answers = {numbers[name]: value for name, value in _attributes().items() if name in numbers}
    answers[102] = 1  # virtual memory management, which only the driver has a name for
    return lambda answer, attribute: put(answer, answers.get(low(attribute), 0))


def _device_properties() -> Function:
    gpu, known = DEVICE.gpu, _attributes()
    properties = headers.structure("cudaDeviceProp")(
        name=gpu.device_name.encode(),
        major=gpu.capability[0],
        minor=gpu.capability[1],
        totalGlobalMem=DEVICE.memory,
        maxThreadsDim=(1024, 1024, 64),
        maxGridSize=MOST_BLOCKS,
        sharedMemPerBlock=known["MaxSharedMemoryPerBlock"],
        sharedMemPerBlockOptin=gpu.shared_memory,
        sharedMemPerMultiprocessor=known["MaxSharedMemoryPerMultiprocessor"],
        regsPerBlock=65536,
        regsPerMultiprocessor=65536,
        maxBlocksPerMultiProcessor=32,
        **{name[0].lower() + name[1:]: value for name, value in known.items()},
    )
    return lambda answer: ctypes.memmove(answer, ctypes.byref(properties), ctypes.sizeof(properties)) and 0


def _function_attributes() -> Function:
    # CUB wants a version that its library was built for. SM89 may be missing, but never SM80.
    sm = DEVICE.gpu.sm
    known = headers.structure("cudaFuncAttributes")(
        maxThreadsPerBlock=1024, numRegs=32, ptxVersion=max(sm // 10 * 10, 75), binaryVersion=sm
    )
    return lambda answer: ctypes.memmove(answer, ctypes.byref(known), ctypes.sizeof(known)) and 0


def _kernel_attribute(answer: int, attribute: int) -> None:
    put(answer, {0: MOST_THREADS, 4: 32}.get(low(attribute), 0))  # threads in a block, and registers


def functions(major: int) -> dict[str, Function]:
    """`major` is CUDA's version."""
    one, device = Native({0: ctypes.c_int(1)}), Native({0: current_device})
    shared: dict[str, Function] = {
        "DeviceGetAttribute": _device_attribute(),
        "DriverGetVersion": (version := Native({0: ctypes.c_int(1000 * major)})),
        "DeviceCanAccessPeer": Native({0: ctypes.c_int(DEVICE.gpu.nvlink)}),
        "OccupancyMaxActiveBlocksPerMultiprocessor": one,
        "OccupancyMaxActiveBlocksPerMultiprocessorWithFlags": one,
        "OccupancyMaxPotentialClusterSize": Native({0: ctypes.c_int(8)}),  # the portable size
        "OccupancyMaxActiveClusters": Native({0: ctypes.c_int(DEVICE.gpu.multiprocessors // 8)}),
    }
    return {
        **{prefix + name: function for name, function in shared.items() for prefix in ("cuda", "cu")},
        **dict.fromkeys(("cudaGetDeviceCount", "cuDeviceGetCount"), Native({0: ctypes.c_int(MOST_DEVICES)})),
        **dict.fromkeys(("cudaGetDevice", "cuCtxGetDevice"), device),
        **dict.fromkeys(
            ("cuCtxGetCurrent", "cuDevicePrimaryCtxRetain"), Native({0: ctypes.c_int64(memory.START)})
        ),
        **dict.fromkeys(("cuFuncGetAttribute", "cuKernelGetAttribute"), _kernel_attribute),
        "cudaRuntimeGetVersion": version,
        "cudaSetDevice": Native(keeps=current_device),
        "cudaGetDeviceProperties": _device_properties(),
        "cudaDeviceGetStreamPriorityRange": Native({0: ctypes.c_int(0), 1: ctypes.c_int(-5)}),
        "cudaFuncGetAttributes": _function_attributes(),
        "cuDeviceGetName": lambda answer: put_text(answer, DEVICE.gpu.device_name),
        "cuDeviceTotalMem": Native({0: ctypes.c_int64(DEVICE.memory)}),
        "cuDeviceGet": lambda answer, ordinal: put(answer, low(ordinal)),
        "cuDevicePrimaryCtxGetState": Native({1: ctypes.c_int(0), 2: ctypes.c_int(1)}),
    }
