"""The numbers of a case, before they are laid out in memory.

Every number is exact in the case's dtype and in its cache's format. So a kernel that writes the cache has one
right answer, and quantisation is never mistaken for error.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_harness.kernels.paging import shared_tokens
from vllm_harness.strategies.kernel.case import KernelCase

CACHE_DTYPES = {
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "int8_per_token": torch.int8,
    "fp8_per_token": torch.float8_e4m3fn,
}
# Unequal, so that a mix-up shows; of few bits, so that a scaled fp8 number is exact in bfloat16.
KEY_SCALE, VALUE_SCALE, OUTPUT_SCALE = 3 / 16, 5 / 64, 5 / 512
# What a value regime adds to scores: to every key's, or to one key's if it is dominant.
SCORE_OFFSETS = {"huge": 40_000.0, "negative": -40_000.0, "dominant": 100.0}


@dataclass
class Sequence:
    queries: Tensor  # [query, heads, head_size]
    keys: Tensor  # [length, kv_heads, head_size]
    values: Tensor  # [length, kv_heads, output_size]


def softmax_scale(case: KernelCase) -> float:
    """Not the usual one, so that a kernel that ignores the argument is caught."""
    return 0.8 / math.sqrt(case.head_size)


def query_scale(case: KernelCase) -> float:
    return 56.0 if case.scores in ("huge", "negative") else 7 / 16


def value_scale(case: KernelCase) -> float:
    return KEY_SCALE if case.layout == "latent" else VALUE_SCALE


def alibi_slopes(case: KernelCase, device: str | torch.device) -> Tensor:
    return 2 ** -torch.linspace(1, 6, case.heads, device=device)


def sink_scores(case: KernelCase, device: str | torch.device) -> Tensor:
    return (torch.arange(case.heads, device=device) * 5 % 7 / 2 - 0.75).to(getattr(torch, case.dtype))


def token_scales(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """A power of two for each token and head, near the one that would fill the format's range."""
    return 2 ** (numbers.float().abs().amax(-1) / _largest(dtype)).log2().round()


def _largest(dtype: torch.dtype) -> float:
    return float((torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max)


def quantized(numbers: Tensor, scale: float | Tensor, dtype: torch.dtype) -> Tensor:
    codes = (numbers.float() / scale).clamp(-_largest(dtype), _largest(dtype))
    return (codes if dtype.is_floating_point else codes.round()).to(dtype)


def _storable(case: KernelCase, numbers: Tensor, scale: float | Tensor) -> Tensor:
    """The nearest numbers that the cache can hold."""
    if case.cache == "same":
        return numbers
    if case.cache.endswith("per_token"):
        scale = token_scales(numbers, CACHE_DTYPES[case.cache])[..., None]
        # With its largest number at the format's limit, a token gives any quantiser this same scale.
        largest = numbers.abs() == numbers.abs().amax(-1, keepdim=True)
        numbers = torch.where(largest, numbers.sign() * scale * _largest(CACHE_DTYPES[case.cache]), numbers)
    return quantized(numbers, scale, CACHE_DTYPES[case.cache]).float() * scale


def make_sequences(case: KernelCase, device: str) -> list[Sequence]:
    generator = torch.Generator().manual_seed(case.seed)
    sequences = []
    for request in case.requests:
        queries = torch.randn(request.query, case.heads, case.head_size, generator=generator)
        keys = torch.randn(request.length, case.kv_heads, case.head_size, generator=generator)
        values = torch.randn(request.length, case.kv_heads, case.output_size, generator=generator)
        if case.scores != "ordinary":
            # One dimension carries the offset, and the others still tell the keys apart.
            queries[..., -1] = SCORE_OFFSETS[case.scores] / softmax_scale(case) / 64
            keys[..., -1] = 64
            if case.scores == "dominant":
                keys[torch.rand(request.length, generator=generator).argsort()[1:], :, -1] = 0
        if case.fp8_query:
            queries = quantized(queries, query_scale(case), torch.float8_e4m3fn).float() * query_scale(case)
        if case.cache != "same":
            keys, values = _storable(case, keys, KEY_SCALE), _storable(case, values, VALUE_SCALE)
        if case.layout == "latent":
            values = keys[..., : case.output_size]
        sequences.append(
            Sequence(*(part.to(device, getattr(torch, case.dtype)) for part in (queries, keys, values)))
        )
    if case.shared_pages:
        counts = shared_tokens(case)
        owner = sequences[counts.index(max(counts))]
        for sequence, count in zip(sequences, counts, strict=True):
            sequence.keys[:count] = owner.keys[:count].clone()
            sequence.values[:count] = owner.values[:count].clone()
    return sequences
