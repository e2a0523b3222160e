"""Launches of compiled kernels. Each is held to the GPU's limits, and then does nothing."""

from __future__ import annotations

import ctypes
import math
import traceback

from vllm_harness.gpu import memory
from vllm_harness.gpu.cuda import status
from vllm_harness.gpu.cuda.properties import MOST_BLOCKS, MOST_THREADS
from vllm_harness.gpu.cuda.stand_ins import Function, Native, low, put
from vllm_harness.gpu.cuda.streams import give_handle
from vllm_harness.gpu.device import DEVICE

_DYNAMIC_SHARED_MEMORY = 8  # the attribute by which a kernel asks for more than the default
_WORD = ctypes.c_size_t
_pushed: list[tuple[int, ...]] = []


def count_launch(stream: int | None = None) -> None:
    """Outside an operator, nothing will compute what the kernel writes."""
    DEVICE.thread.launches += 1
    DEVICE.note_launch(stream)
    if not DEVICE.thread.in_host_code and (caller := _caller()) != "_sleep":
        DEVICE.lacks(f"a CUDA kernel that {caller} launches", stream)


def _caller() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    outside = (item for item in frames if not item.f_globals.get("__name__", "").startswith("vllm_harness."))
    return next((frame.f_code.co_name for frame in outside), "a library")


def _check_launch(grid: tuple[int, ...], block: tuple[int, ...], shared: int, stream: int) -> int:
    count_launch(stream)
    fits = all(0 < size <= most for size, most in zip(grid, MOST_BLOCKS, strict=True))
    if not fits or not 0 < math.prod(block) <= MOST_THREADS:
        return status.failed(status.INVALID_CONFIGURATION)
    return status.failed(status.INVALID_VALUE) if low(shared) > DEVICE.gpu.shared_memory else 0


def _sizes(pair: int, third: int) -> tuple[int, int, int]:
    """Unpack a dim3, which comes in two words."""
    return pair & 0xFFFFFFFF, pair >> 32, third & 0xFFFFFFFF


def _launch(
    _function: int,
    grid: int,
    grid_z: int,
    block: int,
    block_z: int,
    _arguments: int,
    shared: int,
    stream: int,
) -> int:
    return _check_launch(_sizes(grid, grid_z), _sizes(block, block_z), shared, stream)


def _launch_by_driver(
    _function: int,
    x: int,
    y: int,
    z: int,
    threads_x: int,
    threads_y: int,
    threads_z: int,
    shared: int,
    on: int,
) -> int:
    grid, block = tuple(map(low, (x, y, z))), tuple(map(low, (threads_x, threads_y, threads_z)))
    return _check_launch(grid, block, shared, on)


def _launch_configured(configuration: int) -> int:
    """The runtime's configuration and the driver's begin alike."""
    sizes = tuple((ctypes.c_uint * 7).from_address(configuration))
    return _check_launch(sizes[:3], sizes[3:6], sizes[6], _WORD.from_address(configuration + 32).value)


def _pop_configuration(grid: int, block: int, shared: int, stream: int) -> None:
    words = _pushed.pop()
    for place, (pair, third) in ((grid, words[:2]), (block, words[2:4])):
        put(place, pair, _WORD)
        put(place + 8, low(third))
    put(shared, words[4], _WORD)
    put(stream, words[5], _WORD)


def _set_function_attribute(_function: int, attribute: int, value: int) -> int:
    too_much = low(attribute) == _DYNAMIC_SHARED_MEMORY and low(value) > DEVICE.gpu.shared_memory
    return status.failed(status.INVALID_VALUE) if too_much else 0


def _load_unbuilt(answer: int) -> None:
    DEVICE.log.not_run.add("nvcc on DeepGEMM's kernels")
    give_handle(answer)


FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(("cudaLaunchKernel", "cudaLaunchCooperativeKernel", "__cudaLaunchKernel"), _launch),
    **dict.fromkeys(("cuLaunchKernel", "cuLaunchCooperativeKernel"), _launch_by_driver),
    **dict.fromkeys(("cudaLaunchKernelExC", "cuLaunchKernelEx"), _launch_configured),
    **dict.fromkeys(("cudaFuncSetAttribute", "cuFuncSetAttribute"), _set_function_attribute),
    **dict.fromkeys(("cuLibraryLoadFromFile", "cuModuleLoad"), _load_unbuilt),
    **dict.fromkeys(
        (
            *("cuModuleLoadData", "cuModuleGetFunction", "cuLibraryLoadData", "cuLibraryEnumerateKernels"),
            *("cuLibraryGetKernel", "cuKernelGetFunction", "cudaGetFuncBySymbol"),
        ),
        give_handle,
    ),
    "cuLibraryGetKernelCount": Native({0: ctypes.c_int(1)}),
    "__cudaRegisterFatBinary": Native(returns=memory.START),
    "__cudaPushCallConfiguration": lambda a, b, c, d, shared, on: _pushed.append((a, b, c, d, shared, on)),
    "__cudaPopCallConfiguration": _pop_configuration,
    "__cudaGetKernel": lambda answer, function: put(answer, function, ctypes.c_void_p),
}
