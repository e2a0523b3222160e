"""The changes that make a kernel case one step simpler.

Each feature can be dropped in one step, which is how the runner tells a new cause from a known one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from vllm_harness.strategies.kernel.fields import Changes, KernelFields, Request

# The values of each option, simplest first.
_LADDERS: dict[str, tuple[object, ...]] = {
    "relation": ("none",),
    "mode": ("plain",),
    "high_pages": (False,),
    "shared_pages": (False,),
    "shuffled_pages": (False,),
    "padded_pages": (False,),
    "freed_pages": (False,),
    "layout": ("tokens",),
    "strides": ("dense", "token"),
    "padding": (0, 1),
    "fp8_output": (False,),
    "fp8_query": (False,),
    "cache": ("same", "fp8_e4m3", "int8_per_token"),
    "dtype": ("float32", "float16"),
    "scores": ("ordinary", "huge"),
    "softcap": (0.0,),
    "alibi": ("none", "linear"),
    "sinks": (False,),
    "clamp_spans": (False,),
    "chunks": (0, 1),
    "causal": (True,),
    "nan_filler": (False,),
    "seed": (0,),
}


def simpler_fields(case: KernelFields, head_sizes: Sequence[tuple[int, int]]) -> Iterator[Changes]:
    yield {"compiled": False}  # first, since every other step is then far cheaper
    yield from _fewer_requests(case)
    for name, ladder in _LADDERS.items():
        current = getattr(case, name)
        yield from (
            {name: value} for value in (ladder[: ladder.index(current)] if current in ladder else ladder)
        )
    yield {"cache": "same", "fp8_query": False}
    yield from _simpler_masks(case)
    yield from _smaller_sizes(case, head_sizes)
    yield from _shorter_requests(case)


def _smaller(size: int, least: int) -> list[int]:
    """Bold steps first; the last few are small enough to end on the very edge of a fault."""
    steps = {least, least + 1, 1 << size.bit_length() >> 1, (1 << size.bit_length() >> 2) + 1}
    steps |= {size // 2, size - size // 4, size - 16, size - 4, size - 1}
    return sorted(step for step in steps if least <= step < size)


def _each(case: KernelFields, changes: Changes) -> Changes:
    return {"requests": tuple(dataclasses.replace(request, **changes) for request in case.requests)}


def _with_requests(case: KernelFields, requests: tuple[Request, ...]) -> Changes:
    return {
        "requests": requests,
        "clamp_spans": case.clamp_spans and any(request.spans for request in requests),
    }


def _resized(request: Request, query: int, context: int) -> Request:
    last = query + context - 1
    spans = tuple((first, min(end, last)) for first, end in request.spans if first < last)
    pinned = min(request.pinned, last + 1)
    return dataclasses.replace(request, query=query, context=context, spans=spans, pinned=pinned)


def _fewer_requests(case: KernelFields) -> Iterator[Changes]:
    requests = case.requests
    yield from (_with_requests(case, (request,)) for request in requests)
    yield _with_requests(case, tuple(request for request in requests if request.query))
    yield from (
        _with_requests(case, requests[:index] + requests[index + 1 :]) for index in range(len(requests))
    )


def _simpler_masks(case: KernelFields) -> Iterator[Changes]:
    if "per_request_causal" in case.own_features:
        yield from (_each(case, {"causal": None}) | {"causal": causal} for causal in (True, False))
        yield _each(case, {"causal": True})
    yield _each(case, {"spans": ()}) | {"clamp_spans": False}
    yield _each(case, {"pinned": 0})
    yield _each(case, {"pinned": 0}) | {"window": 0, "chunks": 0, "freed_pages": False, "clamp_spans": False}
    # A window of one is a feature, since callers pass it as "0 tokens back", which some kernels read as none.
    yield from ({"window": window} for window in ([2] if case.window == 1 else _smaller(case.window, 2)))


def _smaller_sizes(case: KernelFields, sizes: Sequence[tuple[int, int]]) -> Iterator[Changes]:
    yield from ({"kv_heads": heads} for heads in _smaller(case.kv_heads, 1))
    if case.group > 1:
        yield {"group": 1}
        yield {"group": 1, "kv_heads": max(2, case.kv_heads)}  # the fault may need no more than two heads
        yield from ({"group": group} for group in (2, 3, 16, 17, 32) if group < case.group)
        yield {"group": 1 << (case.group - 1).bit_length()}
    size = case.head_size, case.value_size
    for head_size, value_size in sizes[: sizes.index(size)] if size in sizes else sizes:
        yield {"head_size": head_size, "value_size": value_size}
    yield from ({"block_size": size} for size in (16, 32, 48) if size < case.block_size)
    yield from ({"splits": splits} for splits in (1, 2, 3, 4) if splits < case.splits)
    yield {"splits": 1 << (case.splits - 1).bit_length()}


def _shorter_requests(case: KernelFields) -> Iterator[Changes]:
    requests = case.requests
    longest = max(request.query for request in requests)
    # Turning queries into context keeps the keys; it is all at once for kernels that need one query length.
    for query in _smaller(longest, 1):
        for keep_keys in (True, False):
            shortened = [(request, min(query, request.query)) for request in requests]
            yield _with_requests(
                case,
                tuple(
                    _resized(old, new, old.length - new if keep_keys else old.context)
                    for old, new in shortened
                ),
            )
    for index, request in enumerate(requests):
        for simpler in _simpler_requests(request):
            yield _with_requests(case, (*requests[:index], simpler, *requests[index + 1 :]))


def _simpler_requests(request: Request) -> Iterator[Request]:
    yield from (_resized(request, request.query, context) for context in _smaller(request.context, 0))
    yield from (_resized(request, query, request.context) for query in _smaller(request.query, 1))
    yield from (dataclasses.replace(request, pinned=pinned) for pinned in _smaller(request.pinned, 1))
    for index, (first, last) in enumerate(request.spans):
        before, after = request.spans[:index], request.spans[index + 1 :]
        yield dataclasses.replace(request, spans=before + after)
        for start in _smaller(first, before[-1][1] + 1 if before else 0):
            yield dataclasses.replace(request, spans=(*before, (start, last), *after))
