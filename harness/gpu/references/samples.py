"""Builds the sample inputs of references. They are drawn on the CPU, so every GPU gets the same."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


class Call:
    """The arguments of one call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


def normal(*shape: int, dtype: torch.dtype = BF16, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype).cuda()


def positive(*shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
    return ((torch.rand(shape) + 0.5) * scale).to(dtype).cuda()


def bits(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype).cuda()


def zeros(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.zeros(shape, dtype=dtype).cuda()


def ints(values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.tensor(values, dtype=dtype).cuda()
