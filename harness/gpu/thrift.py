"""Keeps large tensors of zeros, such as a whole model's weights, from costing this machine memory."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import torch

from vllm_harness.gpu import memory
from vllm_harness.gpu.dispatcher import hide_from_dynamo, kernel_of, override
from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.tensors import on_host, span_of

_WORTH_A_LOOK = 64 << 10  # bytes
_LARGE_ON_THE_HOST = 16 << 20  # elements
_LEAVES_A_HOLE = 1 << 20  # in the heap, where the CPU computed it. glibc keeps that unless it is asked
_libc = ctypes.CDLL(None)
_MOVING = {"copy_", "_to_copy", "clone", "cat", "stack", "flip", "repeat", "roll"}


def moves_only_zeros(operator: str, given: list[torch.Tensor]) -> bool:
    """Whether an operator would only move large tensors about that nothing has ever written to."""
    return operator in _MOVING and all(
        tensor.nbytes >= _WORTH_A_LOOK
        and tensor.is_cuda
        and memory.is_untouched(tensor.data_ptr(), span_of(tensor))
        for tensor in given
    )


def release_if_zero(tensor: torch.Tensor) -> None:
    """Give back the pages of a result that has come out as zeros."""
    is_candidate = tensor.is_cuda and tensor.nbytes >= _WORTH_A_LOOK and span_of(tensor) == tensor.nbytes
    if is_candidate and not on_host(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8).max():
        memory.clear(tensor.data_ptr(), tensor.nbytes)
        if tensor.nbytes >= _LEAVES_A_HOLE:
            _libc.malloc_trim(0)


def allocate_lazily_on_the_host() -> None:
    """Make the pages of a large `empty` or `zeros` on the host come only as they are touched."""
    hide_from_dynamo(_allocate)
    for name in ("aten::empty.memory_format", "aten::zeros"):
        override(name, "CPU", functools.partial(_allocate, kernel_of(name, "CPU")))


@passes_on
def _allocate(usual: Any, keys: Any, shape: list[int], **options: Any) -> Any:
    if math.prod(shape) < _LARGE_ON_THE_HOST:
        return usual(keys, shape, **options)
    if options.get("pin_memory"):  # which lies in the GPU's range already
        strides = torch.empty(shape, device="meta").stride()
        tensor = torch.empty_strided(
            shape, strides, dtype=options.get("dtype"), device="cpu", pin_memory=True
        )
        memory.clear(tensor.data_ptr(), tensor.nbytes)
        return tensor
    outline = torch.empty(shape, **options | {"device": "meta"})
    pages = torch.frombuffer(memory.free_pages(span_of(outline)), dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=outline.dtype, device="cpu").set_(pages, 0, outline.shape, outline.stride())
