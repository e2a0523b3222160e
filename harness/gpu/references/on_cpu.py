"""Computes one of torch's own operators with its CPU kernel."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vllm_harness.gpu import memory
from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.own_work import OwnWork
from vllm_harness.gpu.tensors import tensors_in

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "convolution", "_addmm_activation"}
_WIDENING = {"_softmax", "_log_softmax"}  # only on a GPU can they turn float16 into float32 as they go
_ASSERTED_BY_KERNELS = r"out of (bounds|range)|probability|[Cc]lass values"
_FEW_ROWS, _LARGE_WEIGHT = 4, 1 << 16
_SPARSE_WRITERS = re.compile("index|scatter|put")


def compute(func: Any, args: list[Any], kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
    """Run the operator, and copy its results into `outputs`. One that writes in place has none."""
    name = func.overloadpacket.__name__
    for tensor in outputs or ([] if _SPARSE_WRITERS.search(name) else tensors_in(*args[:1])):
        if not memory.host_has_room(tensor.nbytes):
            DEVICE.log.refuse("the case needs more memory than this machine has")
    with OwnWork(f"computing torch's {func.__name__}"):
        for output, result in zip(outputs, tensors_in(result_of(func, args, kwargs)), strict=False):
            output.copy_(result)


@passes_on
def result_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    if name in _PRODUCTS and args[0].is_floating_point() and args[1].itemsize == 2:
        return _product(func.overloadpacket, args, kwargs)
    if name in _WIDENING and args[2]:
        return func(args[0].float(), args[1], False, **kwargs)
    for attempt in (func, lambda *args, **kwargs: _in_wider_types(func, args, kwargs)):
        try:
            return attempt(*args, **kwargs)
        except RuntimeError as error:
            # CUDA's host code has accepted the call, so only what its kernel would assert is vLLM's doing.
            if name.startswith("_assert") or re.search(_ASSERTED_BY_KERNELS, str(error)):
                raise
    DEVICE.leave_uncomputed(func.name())
    return None


@passes_on
def _in_wider_types(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The CPU lacks many kernels for narrow floats and for unsigned integers."""

    def widened(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.float() if tensor.itemsize < 4 else tensor
        return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32) else tensor

    wide_args, wide_kwargs = tree_map_only(Tensor, widened, (args, kwargs))
    result = func(*wide_args, **wide_kwargs)
    for at, parameter in enumerate(func._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            pair = (
                (kwargs[parameter.name], wide_kwargs[parameter.name])
                if parameter.kwarg_only
                else (args[at], wide_args[at])
            )
            for own, wide in zip(*map(tensors_in, pair), strict=True):
                own.copy_(wide)
    return result


def _product(operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Sum in float32, as a GPU does. Most CPUs are also far quicker at that, but for a few rows."""
    if operator is torch.ops.aten.mm and _is_a_decode(*args[:2]) and len(args) == 2:
        result = torch.stack([args[1].T.mv(row.contiguous()) for row in args[0]])
    else:
        wide = [
            item.float() if torch.is_tensor(item) else item
            for item in args
            if not isinstance(item, torch.dtype)
        ]
        result = operator(*wide, **{key: item for key, item in kwargs.items() if key != "out"})
    return kwargs["out"].copy_(result) if "out" in kwargs else result


def _is_a_decode(rows: Tensor, weight: Tensor) -> bool:
    """Widening the weight would then be most of the work, and torch's `mv` sums in float32 without it."""
    return 0 < len(rows) <= _FEW_ROWS and weight.numel() >= _LARGE_WEIGHT and bool(weight.T.is_contiguous())
