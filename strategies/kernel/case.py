"""One call of an attention kernel, as plain data. The worker builds the tensors from it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from vllm_harness.strategies.kernel.fields import KernelFields, Request, features
from vllm_harness.strategies.kernel.relations import Sources, related_forms
from vllm_harness.strategies.kernel.shrinking import simpler_fields
from vllm_harness.strategies.kernel.specs import HEAD_SIZES, KERNELS, KernelSpec, unknown_kernel
from vllm_harness.strategies.plain import to_plain

__all__ = ["KernelCase", "Request"]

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
class KernelCase(KernelFields):
    TYPE: ClassVar[str] = "kernel"
    SUITE: ClassVar[str] = "kernels"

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

    def other_forms(self) -> list[tuple[Self, Sources]]:
        """The forms that `relation` asks for, less those that the kernel does not take."""
        forms = ((self.but(relation="none", **changes), sources) for changes, sources in related_forms(self))
        return [(form, sources) for form, sources in forms if form]

    def simpler(self) -> Iterator[Self]:
        """Only a called kernel or another form, which pose the same problem, may add a feature."""
        seen, needed = {self}, self.features()
        changes = simpler_fields(self, self.spec.head_sizes if self.spec else HEAD_SIZES)
        plainer = (case for change in changes if (case := self.but(**change)) and case.features() <= needed)
        for case in (*self.on_called_kernels(), *plainer, *(form for form, _ in self.other_forms())):
            if case not in seen and (case._is_reachable() or not self._is_reachable()):
                seen.add(case)
                yield case

    def _is_reachable(self) -> bool:
        return self.spec is None or self.spec.is_reachable(self)

    def features(self) -> frozenset[str]:
        if self.spec is None:
            return self.own_features
        return self.own_features - self.spec.requires | ({self.kernel} if self.spec.calls else set())

    def traits(self) -> frozenset[str]:
        """With what this kernel cannot do without, which a defect of one that it calls may need."""
        window = self.window or math.inf
        # vLLM's callers stay within the window, so a defect beyond it must not excuse one of theirs.
        beyond = {
            "a block beyond the window": any(
                item.query > window and not self.is_causal(item) for item in self.requests
            ),
            "a span beyond the window": not self.clamp_spans
            and any(last - first >= window for item in self.requests for first, last in item.spans),
        }
        return self.features() | self.own_features | {name for name, holds in beyond.items() if holds}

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
