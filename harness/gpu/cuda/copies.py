"""Copies and fills that CUDA does itself, with no kernel."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from vllm_harness.gpu import memory
from vllm_harness.gpu.cuda.allocation import is_pinned
from vllm_harness.gpu.cuda.stand_ins import Function
from vllm_harness.gpu.device import DEVICE, LARGE_INTEGER_BYTES

_DEFAULT_STREAM = 0


def _is_wanted(size: int) -> bool:
    return DEVICE.values or size <= LARGE_INTEGER_BYTES


def _copy(target: int, source: int, size: int, stream: int) -> None:
    DEVICE.note_launch(stream)
    is_a_question = size <= 8 and is_pinned(target)  # as `item()` asks, also from inside an operator
    if (is_a_question or not DEVICE.thread.skips_copies) and _is_wanted(size):
        may_go = stream in DEVICE.captures and not memory.holds(source)
        kept = ctypes.string_at(source, size) if may_go else source
        DEVICE.do(lambda: ctypes.memmove(target, kept, size), stream)


def _copy_rows(
    target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int, stream: int
) -> None:
    for row in range(rows if _is_wanted(width * rows) else 0):
        _copy(target + row * target_pitch, source + row * source_pitch, width, stream)


def _copy_batch(targets: int, sources: int, sizes: int, count: int) -> None:
    """A batch cannot be captured, so its stream does not matter."""
    lists = ((ctypes.c_uint64 * count).from_address(start) for start in (targets, sources, sizes))
    for target, source, size in zip(*lists, strict=True):
        _copy(target, source, size, _DEFAULT_STREAM)


def _fill(target: int, byte: int, size: int, stream: int) -> None:
    DEVICE.note_launch(stream)
    if not DEVICE.thread.skips_copies and _is_wanted(size):
        byte &= 255
        DEVICE.do(lambda: ctypes.memset(target, byte, size) if byte else memory.clear(target, size), stream)


def _fill_words(target: int, word: int, count: int, stream: int) -> None:
    DEVICE.note_launch(stream)
    content = (word & 0xFFFFFFFF).to_bytes(4, "little") * count
    DEVICE.do(lambda: ctypes.memmove(target, content, len(content)), stream)


def _at_once(function: Callable[[int, int, int, int], None]) -> Callable[[int, int, int], None]:
    return lambda first, second, third: function(first, second, third, _DEFAULT_STREAM)


def _call_on_host(stream: int, function: int, data: int) -> None:
    DEVICE.note_launch(stream)
    DEVICE.do(functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), data), stream)


_DRIVER_COPIES = ("cuMemcpy", "cuMemcpyHtoD", "cuMemcpyDtoH", "cuMemcpyDtoD")
FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(("cudaMemcpy", *_DRIVER_COPIES), _at_once(_copy)),
    **{f"{name}Async": _copy for name in _DRIVER_COPIES},
    **dict.fromkeys(("cudaMemcpyBatchAsync", "cuMemcpyBatchAsync"), _copy_batch),
    **dict.fromkeys(("cudaMemset", "cuMemsetD8"), _at_once(_fill)),
    **dict.fromkeys(("cudaMemsetAsync", "cuMemsetD8Async"), _fill),
    **dict.fromkeys(("cudaLaunchHostFunc", "cuLaunchHostFunc"), _call_on_host),
    "cudaMemcpyAsync": lambda target, source, size, _kind, stream: _copy(target, source, size, stream),
    "cudaMemcpyPeerAsync": lambda target, _a, source, _b, size, stream: _copy(target, source, size, stream),
    "cudaMemcpy2D": lambda a, b, c, d, width, rows: _copy_rows(a, b, c, d, width, rows, _DEFAULT_STREAM),
    "cudaMemcpy2DAsync": lambda a, b, c, d, width, rows, _kind, on: _copy_rows(a, b, c, d, width, rows, on),
    "cuMemsetD32": _at_once(_fill_words),
    "cuMemsetD32Async": _fill_words,
}
