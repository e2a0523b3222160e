"""Builds a kernel case one choice at a time, each among those that keep it valid."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, get_args

from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.kernel.fields import Changes, Relation, Request
from vllm_harness.strategies.kernel.specs import KernelSpec

T = TypeVar("T")


class Choose(Protocol):
    def __call__(self, options: Sequence[T], /) -> T:
        """One of the options. The first is the simplest."""


@dataclass(frozen=True)
class Sizes:
    kv_heads: tuple[int, ...]
    groups: tuple[int, ...]
    windows: tuple[int, ...]
    requests: tuple[int, ...]
    edges: tuple[int, ...]  # lengths are drawn on and around these, the block size and the window
    rows: int  # the most pairs of a request and a query head
    work: int  # the most pairs of a query head and a key


SMALL = Sizes(
    kv_heads=(1, 2, 2, 3),
    groups=(1, 1, 1, 2, 2, 2, 2, 4, 3, 3, 3, 5, 7, 16, 20, 32),
    windows=(2, 3, 5, 8, 16, 17, 31, 32, 33, 64, 100, 1),
    requests=(1, 2, 2, 3, 3, 5),
    edges=(2, 5, 8, 11, 16, 24, 32, 40, 64, 96, 128, 256, 520),
    rows=80,
    work=50_000,
)
PRODUCTION = Sizes(
    kv_heads=(1, 2, 4, 8),
    groups=(1, 4, 8, 5, 7, 16),
    windows=(128, 512, 1024, 2047, 4096),
    requests=(1, 4, 9, 32),
    edges=(16, 100, 512, 1024, 2048, 3000, 4096, 8192),
    rows=2048,
    work=1 << 26,
)

# Later options may depend on earlier ones.
_OPTIONS: dict[str, tuple[object, ...]] = {
    "dtype": ("float16", "bfloat16"),
    "cache": ("fp8_e4m3", "fp8_e4m3", "fp8_e5m2", "int8_per_token", "fp8_per_token"),
    "fp8_query": (True, True, True),
    "fp8_output": (True,),
    "causal": (False, False),
    "chunks": (1, 2),
    "freed_pages": (True, True),
    "softcap": (2.0, 50.0),
    "alibi": ("linear", "sqrt"),
    "sinks": (True, True),
    "scores": ("huge", "negative", "dominant"),
    "strides": ("token", "head", "head"),
    "layout": ("heads", "fused", "packed"),
    "shared_pages": (True,),
    "padded_pages": (True, True),
    "high_pages": (True,),
    "padding": (1, 3),
    "mode": ("keys_from_cache", "infinite_lse", "base2_lse"),
}


def build_case(spec: KernelSpec, choose: Choose, sizes: Sizes = SMALL) -> KernelCase:
    return _Builder(spec, choose, sizes).build()


class _Builder:
    def __init__(self, spec: KernelSpec, choose: Choose, sizes: Sizes) -> None:
        # A case checks a built-in kernel's preconditions itself. A user's may fail on a half-built case.
        self.spec, self.choose, self.sizes = dataclasses.replace(spec, preconditions={}), choose, sizes
        self.case = KernelCase(spec.name, **spec.simplest_fields())
        # Some cases have an option or two, which nothing else then hides; others have most of them.
        self.reluctance = choose((14, 6, 6, 2))

    def build(self) -> KernelCase:
        head_size, value_size = self.choose(self._head_sizes())
        self.case = self._changed({"head_size": head_size, "value_size": value_size}) or self.case
        self.set("kv_heads", self.sizes.kv_heads)
        self.set("group", self.sizes.groups)
        self.set("block_size", self.spec.block_sizes)
        self.set("splits", (1, 1, 1, 1, 2, 2, 4, 4, 16, 3))
        self.set("window", (0,) * (len(self.sizes.windows) + self.reluctance // 2) + self.sizes.windows)
        for name, values in _OPTIONS.items():
            self.set(name, (getattr(self.case, name),) * self.reluctance + values)
        self.set("nan_filler", (False, True, True, True))
        self.set("shuffled_pages", (False, True, True))
        self._choose_requests()
        self._choose_request_masks()
        relations: tuple[Relation, ...] = get_args(Relation)
        related = dataclasses.replace(self.case, relation=self.choose(relations[:1] * 5 + relations))
        self.case = related if related.other_forms() else self.case
        self.set("seed", range(4))
        return self.case

    def set(self, name: str, values: Sequence[object]) -> None:
        """If the kernel does not take the chosen value, another that it does take is chosen."""
        current, value = getattr(self.case, name), self.choose(values)
        if value == current:
            return
        case = self._changed({name: value})
        if case is None:
            others = (
                self._changed({name: other})
                for other in dict.fromkeys(values)
                if other not in (current, value)
            )
            case = self.choose([other for other in others if other] or [self.case])
        self.case = case

    def _changed(self, changes: Changes) -> KernelCase | None:
        case = self.case.but(**changes)
        taken = case and (case.spec or not self.spec.objection(case)) and self.spec.is_reachable(case)
        return case if taken else None

    def _head_sizes(self) -> list[tuple[int, int]]:
        """Wide heads are slow to interpret, so they come up less often."""
        rare = self.sizes is SMALL
        return [size for size in self.spec.head_sizes for _ in range(1 if rare and size[0] > 96 else 3)]

    def _lengths(self, most: int) -> list[int]:
        case = self.case
        edges = {
            *self.sizes.edges,
            *(size * count for size in (case.block_size, case.window) for count in (1, 2)),
        }
        edges.add(case.window + case.block_size)
        return sorted({edge + step for edge in edges for step in (-1, 0, 1) if 0 < edge + step <= most} | {1})

    def _takes(self, *requests: Request) -> bool:
        return self._changed({"requests": requests}) is not None

    def _choose_requests(self) -> None:
        count = min(self.choose(self.sizes.requests), max(1, self.sizes.rows // self.case.heads))
        work = self.sizes.work // (count * self.case.heads)
        kinds: list[tuple[str, ...]] = [("decode",)] if self._takes(Request(1, 1)) else []
        if self._takes(Request(2)):
            kinds += [
                ("verify",),
                ("decode", "verify", "prefill"),
                ("decode", "verify", "prefill"),
                ("prefill",),
            ]
        mix = self.choose(kinds)
        requests: list[Request] = []
        for _ in range(count):
            # The first may be long, whatever else is in the batch.
            request = self._request(self.choose(mix), work if requests else work * count * 3 // 2)
            if requests and not self._takes(*requests, request):
                request = Request(requests[0].query, request.context)  # the kernel needs one query length
            requests.append(request)
        requests = requests[:: self.choose((1, -1))]
        positions = [None] * (2 * self.reluctance) + [len(requests)] * 2 + [self.choose(range(len(requests)))]
        if self._takes(Request(), Request(0)) and (position := self.choose(positions)) is not None:
            requests.insert(position, Request(0))
        self.case = dataclasses.replace(self.case, requests=tuple(requests))
        if not self.spec.is_reachable(self.case):
            self.case = self._changed({"causal": True}) or self.case

    def _request(self, kind: str, work: int) -> Request:
        if kind == "prefill" and self._takes(Request(9)):
            lengths = self._lengths(int(work**0.5))
            query = self.choose(lengths + lengths[-4:] * 2)
        else:
            query = 1 if kind == "decode" else self.choose(range(2, 9))
        if not self._takes(Request(1, 1)):
            return Request(query)
        # Either the context or the whole sequence ends on an edge.
        length = self.choose(self._lengths(min(work // query, work // 4)))
        return Request(query, self.choose((max(0, length - query), length, length if query == 1 else 0)))

    def _choose_request_masks(self) -> None:
        for name, feature, values in (
            ("causal", "per_request_causal", lambda _request: (True, False)),
            (
                "pinned",
                "pinned_prefix",
                lambda request: [0, *self._lengths(request.length)[: request.length]],
            ),
            ("spans", "spans", self._spans),
        ):
            if feature in self.spec.supports and self.choose([False] * (self.reluctance // 2 + 2) + [True]):
                changes: list[Changes] = [{name: self.choose(values(item))} for item in self.case.requests]
                pairs = zip(self.case.requests, changes, strict=True)
                requests = tuple(dataclasses.replace(request, **change) for request, change in pairs)
                self.case = self._changed({"requests": requests}) or self.case
        self.set("clamp_spans", (False, True))

    def _spans(self, request: Request) -> list[tuple[tuple[int, int], ...]]:
        """None, one or two spans. They lie around the queries, where they make a difference."""
        if request.length < 2:
            return [()]
        positions = range(max(0, request.context - 40), request.length)
        edges = sorted({self.choose(positions) for _ in range(4)})
        spans = tuple(zip(edges[::2], edges[1::2], strict=False))
        return [(), spans, spans, ((positions[0], positions[-1]),)]
