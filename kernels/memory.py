"""Buffers whose unused parts hold filler, so that a kernel which reads or writes them is caught."""

from __future__ import annotations

import math
import mmap

import torch
from torch import Tensor

from vllm_harness.kernels.paging import first_page
from vllm_harness.strategies.kernel.case import KernelCase

GAP = 64  # elements; a multiple of 16, so that rows stay aligned


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers: NaNs then compare equal, and fp8 can be indexed."""
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def poison(tensor: Tensor) -> Tensor:
    """All ones is a NaN in every float format."""
    bits(tensor).fill_(-1)
    return tensor


def fill(case: KernelCase, tensor: Tensor) -> Tensor:
    return poison(tensor) if case.nan_filler else tensor.fill_(7)


def paged_buffer(
    case: KernelCase, pages: int, shape: tuple[int, ...], dtype: torch.dtype, device: str
) -> tuple[Tensor, list[Tensor]]:
    """A tensor of pages of that shape, and the parts of its memory that are in use."""
    size = math.prod(shape)
    stride = size + GAP if case.padded_pages else size
    if case.high_pages and device == "cpu":
        # Gigabytes of address space, of which only the pages in use are ever backed by memory.
        space = mmap.mmap(-1, pages * stride * dtype.itemsize, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
        buffer = torch.frombuffer(space, dtype=dtype).view(pages, stride)
    else:
        buffer = torch.empty(pages, stride, dtype=dtype, device=device)
    used = [fill(case, buffer[:1]), fill(case, buffer[first_page(case) - 1 :])]
    return buffer[:, :size].unflatten(1, shape), used


def token_buffer(
    case: KernelCase, heads: int, size: int, dtype: torch.dtype, device: str
) -> tuple[Tensor, Tensor]:
    """A tensor of [tokens, heads, size] with the case's strides, and all of its memory."""
    tokens = sum(request.query for request in case.requests) + case.padding
    head_stride = size + GAP if case.strides == "head" else size
    token_stride = heads * head_stride + GAP if case.strides == "token" else heads * head_stride
    buffer = fill(case, torch.empty(tokens, token_stride, dtype=dtype, device=device))
    return buffer.as_strided((tokens, heads, size), (token_stride, head_stride, 1)), buffer
