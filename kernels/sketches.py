"""Sums up a tensor, so that it can be compared with one that another vLLM computed."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from vllm_harness.records.facts.outputs import Sketch

_SAMPLED = 509


def sketch(name: str, tensor: Tensor, dtype: torch.dtype | None = None, *, is_layer: bool = False) -> Sketch:
    """`dtype` is the one that it was computed in, if that is not its own."""
    values, dtype = tensor.detach().cpu().flatten().double(), dtype or tensor.dtype
    places = torch.linspace(0, len(values) - 1, min(len(values), _SAMPLED), dtype=torch.float64).long()
    return Sketch(
        name=name,
        digest=hashlib.sha256(values.nan_to_num(1e300).numpy().tobytes()).hexdigest()[:16],
        sample=values[places].nan_to_num(0, 0, 0).tolist(),
        step=torch.finfo(dtype).eps if dtype.is_floating_point else 0,
        is_layer=is_layer,
    )
