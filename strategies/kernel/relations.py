"""Other forms of a kernel case, which must give the same rows as it does."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from vllm_harness.strategies.kernel.fields import Changes, KernelFields, Request

# These change no arithmetic, so not one bit of the output may change.
EXACT = ("repeat", "page_order")
Sources = tuple[int, ...]  # for each request of a form, the original's request that it is part of


def related_forms(case: KernelFields) -> Iterator[tuple[Changes, Sources]]:
    everyone = tuple(range(len(case.requests)))
    if case.relation in ("repeat", "program_order"):
        yield {}, everyone
    elif case.relation == "page_order":
        yield {"shuffled_pages": not case.shuffled_pages}, everyone
    elif case.relation == "split_count":
        yield {"splits": 4 if case.splits <= 2 else case.splits // 2}, everyone
    elif case.relation == "alone" and (len(case.requests) > 1 or case.padding):
        for index, request in enumerate(case.requests):
            yield {"requests": (request,), "padding": 0}, (index,)
    elif case.relation == "chunks" and _can_be_chunked(case):
        for part in (0, 1):
            requests = tuple(_half(request, part) for request in case.requests)
            yield {"requests": requests, "shared_pages": False}, everyone


def _can_be_chunked(case: KernelFields) -> bool:
    looks_ahead = case.own_features & {"non_causal", "spans"}
    return "several_queries" in case.own_features and not looks_ahead


def _half(request: Request, part: int) -> Request:
    if request.query < 2:
        return request
    first = request.query // 2
    query, context = (request.query - first, request.context + first) if part else (first, request.context)
    return dataclasses.replace(
        request, query=query, context=context, pinned=min(request.pinned, query + context)
    )
