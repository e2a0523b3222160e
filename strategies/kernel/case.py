"""One call of an attention kernel, as plain data. The worker builds the tensors from it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from vllm_harness.strategies.case import Case
from vllm_harness.strategies.kernel.features import FEATURES, features
from vllm_harness.strategies.kernel.shrinking import simpler_cases
from vllm_harness.strategies.kernel.specs import KERNELS, KernelSpec, unknown_kernel
from vllm_harness.strategies.plain import to_plain

Relation = Literal["none", "repeat", "program_order", "page_order", "split_count", "alone", "chunks"]

# The first feature means nothing without the others.
_DEPENDENCIES = {
    "chunked_window": features("window"),
    "pinned_prefix": features("window"),
    "freed_pages": features("window"),
    "clamped_spans": features("window spans"),
    "fp8_query": features("fp8_cache"),
}
# Pairs that have no agreed meaning.
_UNDEFINED = (
    *(("non_causal", other) for other in ("alibi", "chunked_window", "pinned_prefix", "spans")),
    *(("spans", other) for other in ("alibi", "chunked_window", "pinned_prefix", "freed_pages")),
    *(("pinned_prefix", other) for other in ("chunked_window", "freed_pages")),
    ("fp8_query", "e5m2"),
)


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
class KernelCase(Case):
    TYPE: ClassVar[str] = "kernel"
    SUITE: ClassVar[str] = "kernels"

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

    def __post_init__(self) -> None:
        if problem := self._size_problem() or self._feature_problem():
            raise ValueError(problem)

    def _size_problem(self) -> str | None:
        for name in ("kv_heads", "group", "head_size", "block_size", "splits"):
            if getattr(self, name) < 1:
                return f"{name} must be at least 1"
        for name in ("padding", "value_size", "window", "chunks", "softcap", "seed"):
            if getattr(self, name) < 0:
                return f"{name} must not be negative"
        if not any(request.query for request in self.requests):
            return "at least one request must have a query"
        if self.chunks and self.window % self.chunks:
            return "the window must be a whole number of chunks"
        if self.layout == "latent" and (self.kv_heads > 1 or self.output_size > self.head_size):
            return "a latent cache has one KV head, and its values are the start of its keys"
        if self.layout == "packed" and self.head_size % 16:
            return "a packed cache needs a head size that is a multiple of 16"
        return None

    def _feature_problem(self) -> str | None:
        used = self.own_features
        for name, needed in _DEPENDENCIES.items():
            if name in used and not needed <= used:
                return f"{name} needs {' and '.join(sorted(needed))}"
        for first, second in _UNDEFINED:
            if first in used and second in used:
                return f"{first} and {second} have no meaning together"
        if self.spec:
            return self.spec.objection(self)
        return None if ":" in self.kernel else unknown_kernel(self.kernel)

    @property
    def spec(self) -> KernelSpec | None:
        """None for a user's kernel, which only a worker can import."""
        return KERNELS.get(self.kernel)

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

    def but(self, **changes: Any) -> Self | None:
        """This case with some fields changed, or None if that is no valid case."""
        try:
            return dataclasses.replace(self, **changes)
        except ValueError:
            return None

    def on_called_kernels(self) -> Iterator[Self]:
        """The same problem for each kernel that this one calls; for a decode kernel, its last rows."""
        for name, changes in (self.spec.calls if self.spec else {}).items():
            decodes = tuple(Request(1, request.length - 1) for request in self.requests if request.query)
            lowered = self.but(kernel=name, **changes)
            if lowered := lowered or self.but(kernel=name, requests=decodes, causal=True, **changes):
                yield lowered

    def simpler(self) -> Iterator[Self]:
        return simpler_cases(self)

    def features(self) -> frozenset[str]:
        if self.spec is None:
            return self.own_features
        return self.own_features - self.spec.requires | ({self.kernel} if self.spec.calls else set())

    def describe(self) -> str:
        fields = to_plain(self)
        shown = [
            name if value is True else f"{name}={str(value).lower()}"
            for name, value in fields.items()
            if name not in ("type", "kernel", "requests")
        ]
        requests = " ".join(_describe(request) for request in self.requests)
        needs = ", ".join(sorted(self.features())) or "none"
        return f"{', '.join([f'{self.kernel} on {requests}', *shown])}; features: {needs}"

    def loads_code(self) -> tuple[str, ...]:
        return () if self.spec else (self.kernel,)


def _describe(request: Request) -> str:
    fields = {"query": request.query} | to_plain(request)
    return f"({', '.join(f'{name}={str(value).lower()}' for name, value in fields.items())})"
