"""A batch's integer tensors, as lists. They need no torch, so a report can print them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from vllm_harness.kernels.paging import make_block_table, new_token_slots
from vllm_harness.strategies.kernel.case import KernelCase, Request


def _requests(case: KernelCase) -> list[Request]:
    return [*case.requests, *[Request(query=0)] * case.padding]


def _spans(case: KernelCase) -> list[list[tuple[int, int]]]:
    most = max(len(request.spans) for request in case.requests)
    return [[*request.spans, *[(0, 0)] * (most - len(request.spans))] for request in _requests(case)]


# By the batch's attribute: the dtype and the values.
INDICES: dict[str, tuple[str, Callable[[KernelCase], Sequence[object]]]] = {
    "query_start": ("int32", lambda case: [0, *itertools.accumulate(each.query for each in _requests(case))]),
    "seq_lens": ("int32", lambda case: [request.length for request in _requests(case)]),
    "block_table": ("int32", make_block_table),
    "slot_mapping": ("int64", new_token_slots),
    "causal_flags": ("bool", lambda case: [case.is_causal(request) for request in _requests(case)]),
    "spans": ("int32", _spans),
    "pinned": ("int32", lambda case: [request.pinned for request in _requests(case)]),
}
