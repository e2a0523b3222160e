"""Host tensors over the GPU's memory. Like a kernel's arguments, they keep nothing alive."""

from __future__ import annotations

import functools
from typing import Any

import torch

from vllm_harness.inside.gpu import memory
from vllm_harness.inside.gpu.device import DEVICE

_LOWEST, _HIGHEST = 1 << 12, 1 << 47  # of a process's addresses
NARROW_FLOATS = frozenset(
    kind
    for kind in vars(torch).values()
    if isinstance(kind, torch.dtype) and kind.is_floating_point and kind.itemsize < 4
)


@functools.cache
def _everything(dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        storage = torch._C._construct_storage_from_data_pointer(
            _LOWEST, torch.device("cpu"), _HIGHEST - _LOWEST
        )
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def at_address(address: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    return _everything(dtype).as_strided((count,), (1,), max(0, address - _LOWEST) // dtype.itemsize)


def on_host(item: Any) -> Any:
    """For an operator's argument: the same with each GPU tensor seen from the host."""
    if isinstance(item, torch.Tensor):
        if not item.is_cuda:
            return item
        offset = max(0, item.data_ptr() - _LOWEST) // item.itemsize
        return _everything(item.dtype).as_strided(item.shape, item.stride(), offset)
    return [on_host(part) for part in item] if isinstance(item, list | tuple) else item


def tensors_in(*items: Any) -> list[torch.Tensor]:
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += [part for part in item if isinstance(part, torch.Tensor)]
    return found


def blank(tensor: torch.Tensor) -> None:
    """For new memory. Where values count it holds poison, so that using it shows; otherwise zeros."""
    storage = tensor.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    if DEVICE.poisons and tensor.is_floating_point() and size <= memory.MOST_POISONED:
        DEVICE.do(lambda: memory.poison(start, size))
    elif size:
        DEVICE.do(lambda: memory.clear(start, size))
