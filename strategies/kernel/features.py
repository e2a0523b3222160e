"""What a kernel case can turn on. A kernel declares the features it takes; a finding names those it needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_harness.strategies.kernel.case import KernelCase


def _odd(size: int) -> bool:
    """Not a power of two, so that a kernel has to pad it."""
    return size.bit_count() != 1


FEATURES: dict[str, Callable[[KernelCase], object]] = {
    # The batch
    "several_queries": lambda case: any(request.query > 1 for request in case.requests),
    "empty_request": lambda case: any(request.query == 0 for request in case.requests),
    "padding": lambda case: case.padding,
    # Sizes
    "grouped": lambda case: case.group > 1,
    "odd_group": lambda case: _odd(case.group),
    "large_group": lambda case: case.group > 16,
    "odd_head_size": lambda case: _odd(case.output_size),
    "odd_block_size": lambda case: _odd(case.block_size),
    "split": lambda case: case.splits > 1,
    "odd_split": lambda case: _odd(case.splits),
    # Number formats
    "half_precision": lambda case: case.dtype != "float32",
    "bfloat16": lambda case: case.dtype == "bfloat16",
    "fp8_cache": lambda case: case.cache in ("fp8_e4m3", "fp8_e5m2"),
    "e5m2": lambda case: case.cache == "fp8_e5m2",
    "per_token_scales": lambda case: case.cache in ("int8_per_token", "fp8_per_token"),
    "fp8_per_token": lambda case: case.cache == "fp8_per_token",
    "fp8_query": lambda case: case.fp8_query,
    "fp8_output": lambda case: case.fp8_output,
    # Which keys a query sees
    "non_causal": lambda case: not all(map(case.is_causal, case.requests)),
    "per_request_causal": lambda case: any(request.causal is not None for request in case.requests),
    "window": lambda case: case.window,
    "unit_window": lambda case: case.window == 1,
    "chunked_window": lambda case: case.chunks,
    "pinned_prefix": lambda case: any(request.pinned for request in case.requests),
    "spans": lambda case: any(request.spans for request in case.requests),
    "clamped_spans": lambda case: case.clamp_spans,
    # Scores
    "softcap": lambda case: case.softcap,
    "alibi": lambda case: case.alibi != "none",
    "alibi_sqrt": lambda case: case.alibi == "sqrt",
    "sinks": lambda case: case.sinks,
    "extreme_scores": lambda case: case.scores in ("huge", "negative"),
    "negative_scores": lambda case: case.scores == "negative",
    "dominant_key": lambda case: case.scores == "dominant",
    # Memory
    "nan_filler": lambda case: case.nan_filler,
    "token_strides": lambda case: case.strides != "dense",
    "head_strides": lambda case: case.strides == "head",
    "head_major_cache": lambda case: case.layout == "heads",
    "fused_cache": lambda case: case.layout == "fused",
    "packed_cache": lambda case: case.layout == "packed",
    "latent_cache": lambda case: case.layout == "latent",
    "shuffled_pages": lambda case: case.shuffled_pages,
    "shared_pages": lambda case: case.shared_pages,
    "padded_pages": lambda case: case.padded_pages,
    "freed_pages": lambda case: case.freed_pages,
    "high_pages": lambda case: case.high_pages,
    # Ways to call one kernel
    "keys_from_cache": lambda case: case.mode == "keys_from_cache",
    "infinite_lse": lambda case: case.mode == "infinite_lse",
    "base2_lse": lambda case: case.mode == "base2_lse",
    # A second form of the same problem is run too
    "relation": lambda case: case.relation != "none",
}


def features(names: str) -> frozenset[str]:
    """A set of features from their names, apart by spaces."""
    return frozenset(names.split())
