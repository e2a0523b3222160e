"""A CUDA runtime and driver that launch nothing. Host code runs on them as it is, checks and all."""

from __future__ import annotations

import bisect
import ctypes
import itertools
import math
import re
from collections.abc import Iterable
from pathlib import Path

from vllm_harness.inside.gpu import cuda_headers, elf, memory, stand_ins
from vllm_harness.inside.gpu.device import DEVICE, LARGE_INTEGER_BYTES, Work
from vllm_harness.inside.gpu.stand_ins import Function, Native, low, put

MOST_DEVICES = 16  # torch's own limit; how many a case has is answered above it
_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_CONFIGURATION, _NOT_SUPPORTED, _NOT_WHILE_CAPTURING = (
    1,
    2,
    9,
    801,
    900,
)
_ERRORS = {
    0: b"no error",
    _INVALID_VALUE: b"invalid argument",
    _OUT_OF_MEMORY: b"out of memory",
    _INVALID_CONFIGURATION: b"invalid configuration argument",
    _NOT_WHILE_CAPTURING: b"operation not permitted when stream is capturing",
}
NO_STAND_IN = "the software GPU has no stand-in for this call"
_ERROR_TEXTS = {
    code: ctypes.create_string_buffer(text) for code, text in (_ERRORS | {-1: NO_STAND_IN.encode()}).items()
}
MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = 1024
_DYNAMIC_SHARED_MEMORY = 8  # the attribute by which a kernel asks for more than the default
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t

_current_device, _last_error, _capture_id = ctypes.c_int(), ctypes.c_int(), ctypes.c_int64()
_handles = itertools.count(memory.START + 16, 16)
_sizes: dict[int, int] = {}  # of what counts against the GPU's memory, by address or handle
_pinned: list[tuple[int, int]] = []  # starts and ends, in order
_pushed: list[tuple[int, ...]] = []
_graphs: dict[int, list[Work]] = {}


def load_cuda(extensions: Iterable[Path]) -> None:
    """Before torch is imported. `extensions` may need driver functions that no header names."""
    runtime = cuda_headers.find("nvidia", "*/lib/libcudart.so.*")
    major = int(runtime.name.split(".")[2])
    needed = {
        name
        for path in extensions
        for name in elf.functions_of(path, defined=False)
        if re.match("cu[A-Z]", name)
    }
    version = Native({0: ctypes.c_int(1000 * major)})
    device_attribute = _device_attribute()

    def entry_point(name: int, answer: int, _version: int, _flags: int, status: int) -> None:
        put(
            answer,
            ctypes.cast(getattr(driver, ctypes.string_at(name).decode(), driver.cuInit), _POINTER).value or 0,
            _POINTER,
        )
        put(status, 0)

    shared: dict[str, Function] = {
        "DeviceGetAttribute": device_attribute,
        "DriverGetVersion": version,
        "MemGetInfo": _memory_info,
    }
    driver = stand_ins.load(
        "libcuda.so.1",
        needed | cuda_headers.driver_functions(),
        _driver_functions()
        | {f"cu{name}": item for name, item in shared.items()}
        | {"cuGetProcAddress_v2": entry_point},
        Native(),
    )
    own: dict[str, Function] = {
        "cudaRuntimeGetVersion": version,
        "cudaGetDriverEntryPointByVersion": entry_point,
        "cudaGetDriverEntryPoint": lambda name, answer, flags, status: entry_point(
            name, answer, 0, flags, status
        ),
    }
    functions = _runtime_functions() | {f"cuda{name}": item for name, item in shared.items()} | own
    stand_ins.load(runtime.name, elf.functions_of(runtime, defined=True), functions, Native())
    for name in ("libcublasLt", "libcublas"):  # the real ones hold a runtime of their own
        library = cuda_headers.find("nvidia", f"*/lib/{name}.so.*")
        stand_ins.load(
            library.name, elf.functions_of(library, defined=True), _blas_functions(major), Native()
        )


def is_pinned(address: int) -> bool:
    place = bisect.bisect(_pinned, (address + 1, 0))
    return bool(place) and address < _pinned[place - 1][1]


def _pin(address: int, size: int) -> None:
    bisect.insort(_pinned, (address, address + size))


def _failed(code: int) -> int:
    _last_error.value = code
    return code


def _new_handle(answer: int) -> None:
    put(answer, next(_handles), _POINTER)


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
        "MaxThreadsPerBlock": _MOST_THREADS,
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
    numbers = cuda_headers.attribute_numbers()
    answers = {numbers[name]: value for name, value in _attributes().items() if name in numbers}
    answers[102] = 1  # virtual memory management, which only the driver has a name for
    return lambda answer, attribute: put(answer, answers.get(low(attribute), 0))


def _device_properties() -> Function:
    gpu, known = DEVICE.gpu, _attributes()
    properties = cuda_headers.structure("cudaDeviceProp")(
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
    known = cuda_headers.structure("cudaFuncAttributes")(
        maxThreadsPerBlock=1024, numRegs=32, ptxVersion=max(sm // 10 * 10, 75), binaryVersion=sm
    )
    return lambda answer: ctypes.memmove(answer, ctypes.byref(known), ctypes.sizeof(known)) and 0


def _counted(answer: int, size: int, key: int) -> int:
    if size > DEVICE.free and DEVICE.is_bounded:
        return _OUT_OF_MEMORY
    _sizes[key] = size
    DEVICE.allocated += size
    put(answer, key, _POINTER)
    return 0


def _allocate(answer: int, size: int) -> int:
    return (
        _failed(_OUT_OF_MEMORY) if size > memory.SIZE // 4 or _counted(answer, size, memory.take(size)) else 0
    )


def _release(key: int) -> None:
    DEVICE.allocated -= _sizes.pop(key, 0)


def _free(address: int) -> None:
    memory.clear(address, _sizes.get(address, 0))
    _release(address)


def _allocate_pinned(answer: int, size: int) -> None:
    put(answer, address := memory.take(size), _POINTER)
    _pin(address, size)


def _is_ours(address: int) -> bool:
    return memory.START <= address < memory.START + memory.SIZE


def _describe_pointer(answer: int, address: int) -> None:
    kind = 1 if is_pinned(address) else 2 if _is_ours(address) else 0
    put(answer, kind)
    put(answer + 4, _current_device.value)
    for offset, has_it in ((8, kind), (16, kind != 2)):
        put(answer + offset, address if has_it else 0, _POINTER)


def _memory_info(free: int, total: int) -> None:
    put(free, DEVICE.free, _SIZE)
    put(total, DEVICE.memory, _SIZE)


def _copy(target: int, source: int, size: int) -> None:
    is_a_question = size <= 8 and is_pinned(target)  # as `item()` asks, also from inside an operator
    if (is_a_question or not DEVICE.copies_itself) and (DEVICE.values or size <= LARGE_INTEGER_BYTES):
        kept = (
            ctypes.string_at(source, size) if DEVICE.capture is not None and not _is_ours(source) else source
        )
        DEVICE.do(lambda: ctypes.memmove(target, kept, size))


def _fill(target: int, byte: int, size: int) -> None:
    if not DEVICE.copies_itself and (DEVICE.values or size <= LARGE_INTEGER_BYTES):
        DEVICE.do(
            lambda: ctypes.memset(target, byte & 255, size) if byte & 255 else memory.clear(target, size)
        )


def _synchronize() -> int:
    return 0 if DEVICE.capture is None else _failed(_NOT_WHILE_CAPTURING)


def _synchronize_stream(stream: int) -> int:
    """The default stream is never captured. torch 2.13 waits for it as each capture begins."""
    return _synchronize() if stream else 0


def _halves(word: int, third: int) -> tuple[int, int, int]:
    return word & 0xFFFFFFFF, word >> 32, third & 0xFFFFFFFF


def _check_launch(grid: tuple[int, ...], block: tuple[int, ...], shared: int) -> int:
    DEVICE.compiled_launches += 1
    fits = all(0 < size <= most for size, most in zip(grid, MOST_BLOCKS, strict=True))
    if not fits or not 0 < math.prod(block) <= _MOST_THREADS:
        return _failed(_INVALID_CONFIGURATION)
    return _failed(_INVALID_VALUE) if shared > DEVICE.gpu.shared_memory else 0


def _launch(
    _function: int, grid: int, grid_z: int, block: int, block_z: int, _arguments: int, shared: int
) -> int:
    return _check_launch(_halves(grid, grid_z), _halves(block, block_z), shared)


def _launch_configured(configuration: int) -> int:
    sizes = tuple((ctypes.c_uint * 6).from_address(configuration))
    return _check_launch(sizes[:3], sizes[3:], _SIZE.from_address(configuration + 24).value)


def _pop_configuration(grid: int, block: int, shared: int, stream: int) -> None:
    words = _pushed.pop()
    for place, (pair, third) in ((grid, words[:2]), (block, words[2:4])):
        put(place, pair, _SIZE)
        put(place + 8, low(third))
    put(shared, words[4], _SIZE)
    put(stream, words[5], _SIZE)


def _set_function_attribute(_function: int, attribute: int, value: int) -> int:
    too_much = low(attribute) == _DYNAMIC_SHARED_MEMORY and low(value) > DEVICE.gpu.shared_memory
    return _failed(_INVALID_VALUE) if too_much else 0


def _begin_capture() -> None:
    DEVICE.capture, DEVICE.capture_status.value = [], 1
    _capture_id.value += 1


def _end_capture(_stream: int, answer: int) -> None:
    _graphs[handle := next(_handles)], DEVICE.capture, DEVICE.capture_status.value = (
        DEVICE.capture or [],
        None,
        0,
    )
    put(answer, handle, _POINTER)


def _replay(graph: int) -> None:
    from torch.utils._python_dispatch import _disable_current_modes

    if DEVICE.computes and not DEVICE.values:  # a rehearsal, whose inputs were not computed
        return
    with _disable_current_modes():
        for work in _graphs[graph]:
            DEVICE.do(work)


def _error_text(code: int) -> int:
    return ctypes.addressof(_ERROR_TEXTS.get(low(code), _ERROR_TEXTS[-1]))


def _runtime_functions() -> dict[str, Function]:
    one = Native({0: ctypes.c_int(1)})
    functions: dict[str, Function] = {
        "GetDeviceCount": Native({0: ctypes.c_int(MOST_DEVICES)}),
        "GetDevice": Native({0: _current_device}),
        "SetDevice": Native(keeps=_current_device),
        "GetLastError": Native(returns=_last_error, clears=True),
        "PeekAtLastError": Native(returns=_last_error),
        "GetErrorString": _error_text,
        "GetErrorName": _error_text,
        "GetDeviceProperties": _device_properties(),
        "DeviceCanAccessPeer": Native({0: ctypes.c_int(DEVICE.gpu.nvlink)}),
        "DeviceGetStreamPriorityRange": Native({0: ctypes.c_int(0), 1: ctypes.c_int(-5)}),
        **dict.fromkeys(("Malloc", "MallocAsync"), _allocate),
        **dict.fromkeys(("Free", "FreeAsync"), _free),
        **dict.fromkeys(("HostAlloc", "MallocHost"), _allocate_pinned),
        "HostRegister": _pin,
        "HostGetDevicePointer": lambda answer, address: put(answer, address, _POINTER),
        "PointerGetAttributes": _describe_pointer,
        **dict.fromkeys(("Memcpy", "MemcpyAsync"), _copy),
        **dict.fromkeys(("Memset", "MemsetAsync"), _fill),
        **dict.fromkeys(("StreamCreate", "StreamCreateWithFlags", "StreamCreateWithPriority"), _new_handle),
        **dict.fromkeys(("EventCreate", "EventCreateWithFlags"), _new_handle),
        "EventElapsedTime": lambda answer: put(answer, 1.0, ctypes.c_float),
        "StreamSynchronize": _synchronize_stream,
        "DeviceSynchronize": _synchronize,
        "StreamIsCapturing": Native({1: DEVICE.capture_status}),
        "StreamGetCaptureInfo": Native({1: DEVICE.capture_status, 2: _capture_id}),
        "StreamBeginCapture": _begin_capture,
        "StreamEndCapture": _end_capture,
        "GraphGetNodes": Native({2: ctypes.c_int64(1)}),
        **dict.fromkeys(
            ("GraphInstantiate", "GraphInstantiateWithFlags"),
            lambda answer, graph: put(answer, graph, _POINTER),
        ),
        "GraphLaunch": _replay,
        **dict.fromkeys(("LaunchKernel", "LaunchCooperativeKernel"), _launch),
        "LaunchKernelExC": _launch_configured,
        "FuncGetAttributes": _function_attributes(),
        "FuncSetAttribute": _set_function_attribute,
        "OccupancyMaxActiveBlocksPerMultiprocessor": one,
        "OccupancyMaxActiveBlocksPerMultiprocessorWithFlags": one,
        "OccupancyMaxActiveClusters": Native({0: ctypes.c_int(DEVICE.gpu.multiprocessors // 8)}),
    }
    return {f"cuda{name}": function for name, function in functions.items()} | {
        "__cudaRegisterFatBinary": Native(returns=memory.START),
        "__cudaPushCallConfiguration": lambda a, b, c, d, shared, stream: _pushed.append(
            (a, b, c, d, shared, stream)
        ),
        "__cudaPopCallConfiguration": _pop_configuration,
        "__cudaLaunchKernel": _launch,
        "__cudaGetKernel": lambda answer, function: put(answer, function, _POINTER),
    }


def _load_unbuilt(answer: int) -> None:
    DEVICE.lacks("nvcc on DeepGEMM's kernels")
    _new_handle(answer)


def _driver_functions() -> dict[str, Function]:
    context = Native({0: ctypes.c_int64(memory.START)})
    functions: dict[str, Function] = {
        **dict.fromkeys(("CtxGetCurrent", "DevicePrimaryCtxRetain"), context),
        "CtxGetDevice": Native({0: _current_device}),
        "DeviceGet": lambda answer, ordinal: put(answer, low(ordinal)),
        "DeviceGetCount": Native({0: ctypes.c_int(MOST_DEVICES)}),
        "DevicePrimaryCtxGetState": Native({1: ctypes.c_int(0), 2: ctypes.c_int(1)}),
        **dict.fromkeys(
            ("GetErrorString", "GetErrorName"), lambda code, answer: put(answer, _error_text(code), _POINTER)
        ),
        "GetExportTable": Native(
            returns=_NOT_SUPPORTED
        ),  # how a runtime that is linked into a library starts
        "MemGetAllocationGranularity": Native({0: ctypes.c_int64(memory.GRANULE)}),
        "MemAddressReserve": lambda answer, size: put(answer, memory.take(size), _POINTER),
        "MemCreate": lambda answer, size: _counted(answer, size, next(_handles)),
        "MemRelease": _release,
        "MemUnmap": memory.clear,
        "LibraryLoadFromFile": _load_unbuilt,
        "ModuleLoad": _load_unbuilt,
        **dict.fromkeys(("LibraryEnumerateKernels", "LibraryGetKernel", "KernelGetFunction"), _new_handle),
        "ModuleGetFunction": _new_handle,
        "LibraryGetKernelCount": Native({0: ctypes.c_int(1)}),
        "MemsetD8": _fill,
        "MemsetD8Async": _fill,
    }
    return {f"cu{name}": function for name, function in functions.items()}


def _blas_functions(major: int) -> dict[str, Function]:
    def one_algorithm(
        _a: int, _b: int, _c: int, _d: int, _e: int, _f: int, _g: int, _h: int, _i: int, count: int
    ) -> None:
        put(count, 1)

    created = ("cublasCreate", "cublasLtCreate", "cublasLtMatmulDescCreate", "cublasLtMatrixLayoutCreate")
    return {
        **dict.fromkeys(
            (*created, "cublasLtMatmulPreferenceCreate"), Native({0: ctypes.c_int64(memory.START)})
        ),
        "cublasLtMatmulAlgoGetHeuristic": one_algorithm,
        "cublasLtGetVersion": Native(returns=10000 * major + 100),
    }
