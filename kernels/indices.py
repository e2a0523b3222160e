"""A batch's integer tensors, as lists."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from vllm_harness.kernels.paging import make_block_table, new_token_slots
from vllm_harness.strategies.kernel.case import KernelCase

T = TypeVar("T")


def _padded(case: KernelCase, values: list[T], padding: T) -> list[T]:
    """Return a value for each request, and then one for each row of padding."""
    return values + [padding] * case.padding


def _query_start(case: KernelCase) -> list[int]:
    return [0, *itertools.accumulate(_padded(case, [each.query for each in case.requests], 0))]


def _causal_flags(case: KernelCase) -> list[bool]:
    return _padded(
        case, [case.causal if each.causal is None else each.causal for each in case.requests], case.causal
    )


def _spans(case: KernelCase) -> list[list[tuple[int, int]]]:
    most = max(len(request.spans) for request in case.requests)
    rows = [[*request.spans, *[(0, 0)] * (most - len(request.spans))] for request in case.requests]
    return _padded(case, rows, [(0, 0)] * most)


# By the batch's attribute: the dtype and the values.
INDICES: dict[str, tuple[str, Callable[[KernelCase], Sequence[object]]]] = {
    "query_start": ("int32", _query_start),
    "seq_lens": ("int32", lambda case: _padded(case, [each.length for each in case.requests], 0)),
    "block_table": ("int32", make_block_table),
    "slot_mapping": ("int64", new_token_slots),
    "causal_flags": ("bool", _causal_flags),
    "spans": ("int32", _spans),
    "pinned": ("int32", lambda case: _padded(case, [each.pinned for each in case.requests], 0)),
}
