"""The fields of a kernel case, and the features that they turn on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from vllm_harness.strategies.case import Case

Changes = dict[str, Any]  # new values, by field
Relation = Literal["none", "repeat", "program_order", "page_order", "split_count", "alone", "chunks"]


@dataclass(frozen=True)
class Request:
    """One sequence of the batch. With one query it is a decode; with none, it is empty."""

    query: int = 1  # new tokens
    context: int = 0  # tokens before them, already in the cache
    causal: bool | None = None  # overrides the case's; kernels are then given a flag for each request
    spans: tuple[tuple[int, int], ...] = ()  # first and last positions of ranges that see all of themselves
    pinned: int = 0  # leading tokens that stay visible outside the window

    @property
    def length(self) -> int:
        return self.context + self.query

    def __post_init__(self) -> None:
        if min(self.query, self.context, self.pinned) < 0 or self.pinned > self.length:
            raise ValueError(
                "query, context and pinned must not be negative, and pinned must fit the request"
            )
        if self.context and not self.query:
            raise ValueError("a request with no query has no context either")
        edges = [-1, *(edge for span in self.spans for edge in span), self.length]
        if edges != sorted(set(edges)):
            raise ValueError("spans must be in order, apart, longer than one token and inside the request")


@dataclass(frozen=True)
class KernelFields(Case):
    kernel: str  # one of KERNELS, or MODULE:ATTR for a user's own
    requests: tuple[Request, ...] = (Request(),)
    padding: int = 0  # trailing requests of length 0, each with a token row, as in a padded CUDA graph

    kv_heads: int = 1
    group: int = 1  # query heads for each KV head
    head_size: int = 32
    value_size: int = 0  # if it differs from head_size
    block_size: int = 16
    splits: int = 1  # parts into which the keys are cut: segments, KV splits, chunks or ranks

    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    cache: Literal["same", "fp8_e4m3", "fp8_e5m2", "int8_per_token", "fp8_per_token"] = "same"
    fp8_query: bool = False
    fp8_output: bool = False

    causal: bool = True
    window: int = 0  # a query sees keys less than this far away
    chunks: int = 0  # the window is this many aligned chunks instead, the query's own being the last
    clamp_spans: bool = False  # the window bounds the past inside spans too

    softcap: float = 0.0
    alibi: Literal["none", "linear", "sqrt"] = "none"
    sinks: bool = False
    scores: Literal["ordinary", "huge", "negative", "dominant"] = "ordinary"

    nan_filler: bool = False  # memory that must not matter holds NaN, not a finite number
    strides: Literal["dense", "token", "head"] = "dense"  # what is followed by a gap in queries and outputs
    layout: Literal["tokens", "heads", "fused", "packed", "latent"] = "tokens"
    shuffled_pages: bool = False
    shared_pages: bool = False  # requests have a prefix in common, as with prefix caching
    padded_pages: bool = False
    freed_pages: bool = False  # pages behind the window are replaced by the null page
    high_pages: bool = False  # pages lie over 2**31 elements into the cache

    mode: Literal["plain", "keys_from_cache", "infinite_lse", "base2_lse"] = "plain"
    relation: Relation = "none"
    seed: int = 0
    compiled: bool = False  # for the simulated GPU, and run as compiled, in place of the interpreter

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def output_size(self) -> int:
        return self.value_size or self.head_size

    @functools.cached_property
    def own_features(self) -> frozenset[str]:
        return frozenset(name for name, is_on in FEATURES.items() if is_on(self))

    def is_causal(self, request: Request) -> bool:
        return self.causal if request.causal is None else request.causal


def _odd(size: int) -> bool:
    """Not a power of two, so that a kernel has to pad it."""
    return size.bit_count() != 1


# A kernel declares the features that it takes, and a finding names those that it needs.
FEATURES: dict[str, Callable[[KernelFields], object]] = {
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
    "compiled": lambda case: case.compiled,
}


def features(names: str) -> frozenset[str]:
    """A set of features from their names, apart by spaces."""
    return frozenset(names.split())
