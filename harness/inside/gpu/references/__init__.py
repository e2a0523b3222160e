"""What each compiled operator computes, from the arguments that it was really given."""

from __future__ import annotations

import re
from typing import Any

import torch

from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.references import (
    attention,
    caches,
    experts,
    indexer,
    layers,
    quantized,
    recurrent,
)
from vllm_harness.inside.gpu.references.registry import compute, exists

__all__ = [
    "attention",
    "caches",
    "compute",
    "exists",
    "experts",
    "indexer",
    "layers",
    "quantized",
    "recurrent",
]

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "convolution"}
_WIDENING = {"_softmax", "_log_softmax"}  # only on a GPU can they turn float16 into float32 as they go
_ASSERTED_BY_KERNELS = r"out of (bounds|range)|probability|[Cc]lass values"


def passing_on_to_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One of torch's own operators."""
    name = func.overloadpacket.__name__
    if name in _PRODUCTS and args[0].is_floating_point() and args[0].itemsize == 2:
        return _product(func.overloadpacket, args, kwargs)
    if name == "_scaled_mm":
        return quantized.torch_scaled_mm(*args, **kwargs)
    if name in _WIDENING and args[2]:
        return func(args[0].float(), args[1], False, **kwargs)
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        # CUDA's host code has accepted the call, so only what its kernel would assert is vLLM's doing.
        if re.search(_ASSERTED_BY_KERNELS, str(error)):
            raise
    DEVICE.not_computed.add(func.name())
    return None


def _product(operator: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """Summed in float32, as on a GPU. Most CPUs are also far quicker at that."""
    wide = [
        item.float() if torch.is_tensor(item) else item for item in args if not isinstance(item, torch.dtype)
    ]
    result = operator(*wide, **{key: item for key, item in kwargs.items() if key in ("alpha", "beta")})
    return kwargs["out"].copy_(result) if "out" in kwargs else result
