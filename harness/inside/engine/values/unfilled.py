"""Finds the parameters that a checkpoint never filled, whatever the model's loader says that it did."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from vllm_harness.gpu import installed
from vllm_harness.gpu.tensors import on_host

UNFILLED: list[str] = []  # of the one model that this process loads from a checkpoint


@contextlib.contextmanager
def noting_unfilled(model: Any) -> Iterator[None]:
    """Each is NaN while the loader runs. What it leaves so gets back what it held, and the run goes on."""
    wide = {name: item for name, item in model.named_parameters() if _is_a_weight(name, item)}
    before = {name: _values(item).clone() for name, item in wide.items()}
    for item in wide.values():
        _values(item).fill_(torch.nan)
    yield
    for name, item in model.named_parameters():
        if name in before and item.shape == before[name].shape:
            values = _values(item)
            if (missed := values.isnan()).any():
                values.copy_(torch.where(missed, before[name], values))
                # Zeros are padding that a loader need not touch.
                UNFILLED.extend([name] * bool(missed.all() or before[name][missed].ne(0).any()))


def _values(item: torch.Tensor) -> torch.Tensor:
    return on_host(item.data) if installed() else item.data


def _is_a_weight(name: str, item: torch.Tensor) -> bool:
    """A checkpoint may leave out the scales of quantization."""
    return item.is_cuda and item.is_floating_point() and item.itemsize > 1 and not name.endswith("_scale")
