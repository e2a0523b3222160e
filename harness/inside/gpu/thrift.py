"""Keeps large tensors of zeros, such as a whole model's weights, from costing this machine memory."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import torch

from vllm_harness.inside.gpu import memory
from vllm_harness.inside.gpu.tensors import on_host

_WORTH_A_LOOK = 64 << 10  # bytes
_LARGE_ON_THE_HOST = 16 << 20  # elements
_LEAVES_A_HOLE = 1 << 20  # in the heap, where the CPU computed it. glibc keeps that unless it is asked
_libc = ctypes.CDLL(None)
_MOVING = {"copy_", "_to_copy", "clone", "cat", "stack", "flip", "repeat", "roll"}


def _span(tensor: torch.Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((reach + 1) * tensor.itemsize) if tensor.numel() else 0


def moves_only_zeros(operator: str, given: list[torch.Tensor]) -> bool:
    """Whether an operator would only move large tensors about that nothing has ever written to."""
    return operator in _MOVING and all(
        tensor.nbytes >= _WORTH_A_LOOK
        and tensor.is_cuda
        and memory.is_untouched(tensor.data_ptr(), _span(tensor))
        for tensor in given
    )


def release_if_zero(tensor: torch.Tensor) -> None:
    """Give back the pages of a result that has come out as zeros."""
    is_candidate = tensor.is_cuda and tensor.nbytes >= _WORTH_A_LOOK and _span(tensor) == tensor.nbytes
    if is_candidate and not on_host(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8).max():
        memory.clear(tensor.data_ptr(), tensor.nbytes)
        if tensor.nbytes >= _LEAVES_A_HOLE:
            _libc.malloc_trim(0)


def lazily_on_the_host(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """For a large `empty` or `zeros` on the host, return a tensor whose pages come as they are touched."""
    shape, device = args[0], kwargs.get("device")
    is_large = (
        isinstance(shape, list | tuple)
        and all(type(size) is int for size in shape)
        and math.prod(shape) >= _LARGE_ON_THE_HOST
    )
    if not is_large or (device is not None and device.type != "cpu") or torch._guards.active_fake_mode():
        return None
    if kwargs.get("pin_memory"):  # which lies in the GPU's range already
        tensor = torch.empty(shape, dtype=kwargs.get("dtype"), device="cpu", pin_memory=True)
        memory.clear(tensor.data_ptr(), tensor.nbytes)
        return tensor
    outline = operator(*args, **kwargs | {"device": torch.device("meta")})
    pages = torch.frombuffer(memory.free_pages(_span(outline)), dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=outline.dtype, device="cpu").set_(pages, 0, outline.shape, outline.stride())
