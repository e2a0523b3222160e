"""Runs each reference's sample, on whichever GPU this process has, and compares two such runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_harness.gpu.references.registry import REFERENCES
from vllm_harness.gpu.tensors import tensors_in

# Of the largest value. A kernel sums in another order than its reference, and may round on the way.
_ALLOWED = {torch.float8_e4m3fn: 0.07, torch.bfloat16: 0.03, torch.float16: 0.01, torch.float32: 0.01}
_MOST_ROUNDED_APART = 0.02  # the share of bytes, such as quantized values, that a near tie may change


def run_sample(name: str, operator: Callable[..., Any]) -> list[Tensor]:
    """Call an operator on its sample. Return what must agree of its results and arguments, on the host."""
    declared = REFERENCES[name]
    torch.manual_seed(0)
    call = declared.sample()
    result = operator(*call.args, **call.kwargs)
    tensors = [*tensors_in(result), *tensors_in(*call.args, *call.kwargs.values())]
    return declared.compared([tensor.cpu() for tensor in tensors])


def disagreement(real: list[Tensor], ours: list[Tensor]) -> str:
    """Say how two runs of a sample differ. Return nothing if they agree."""
    if [(item.shape, item.dtype) for item in real] != [(item.shape, item.dtype) for item in ours]:
        return "the results have other shapes or dtypes"
    for number, (wanted, given) in enumerate(zip(real, ours, strict=True)):
        if not wanted.numel():
            continue
        if not wanted.is_floating_point():
            share = float((wanted != given).float().mean())
            if share > (_MOST_ROUNDED_APART if wanted.itemsize == 1 else 0):
                return f"{share:.0%} of tensor {number} differs"
            continue
        allowed = _ALLOWED[wanted.dtype] * float(wanted.float().nan_to_num(0, 0, 0).abs().max())
        if not torch.isclose(given.float(), wanted.float(), 0, allowed).all():
            return f"tensor {number} is off by {float((given.float() - wanted.float()).abs().max()):.3g}"
    return ""
