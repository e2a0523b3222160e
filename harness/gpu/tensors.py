"""Host tensors over the GPU's memory. Like a kernel's arguments, they keep nothing alive."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from vllm_harness.gpu import memory
from vllm_harness.gpu.device import DEVICE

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
    """Return an operator's argument with each GPU tensor replaced by a host tensor over the same memory."""
    if isinstance(item, torch.Tensor):
        if not item.is_cuda:
            return item
        offset = max(0, item.data_ptr() - _LOWEST) // item.itemsize
        return _everything(item.dtype).as_strided(item.shape, item.stride(), offset)
    return [on_host(part) for part in item] if isinstance(item, list | tuple) else item


def span_of(tensor: torch.Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((reach + 1) * tensor.itemsize) if tensor.numel() else 0


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Turn off the program's own modes, such as its default device, for work of ours on the host."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
        yield


def tensors_in(*items: Any) -> list[torch.Tensor]:
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += [part for part in item if isinstance(part, torch.Tensor)]
    return found


def blank(tensor: torch.Tensor) -> None:
    """Fill new memory: with poison if the mode sanitizes, so that using it shows, and else with zeros."""
    storage = tensor.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    if DEVICE.sanitizes and DEVICE.values and tensor.is_floating_point() and size <= memory.MOST_POISONED:
        DEVICE.do(lambda: memory.poison(start, size))
    elif size:
        DEVICE.do(lambda: memory.clear(start, size))


_captured_draws = itertools.count()


def host_generator(generator: torch.Generator | None) -> torch.Generator:
    """Return a CPU generator whose numbers depend on a CUDA generator's seed and offset, as a kernel's do."""
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    position = next(_captured_draws) if DEVICE.captures else generator.get_offset()
    return torch.Generator("cpu").manual_seed(hash((generator.initial_seed(), position)) % 2**63)
