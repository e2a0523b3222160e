"""Which page holds which token."""

from __future__ import annotations

import math
import random

from vllm_harness.strategies.kernel.case import KernelCase


def first_page(case: KernelCase) -> int:
    """Page 0 is vLLM's null page, and the one before the first is left unused."""
    if case.high_pages:
        return 2 + 2**31 // (case.block_size * case.kv_heads * min(case.head_size, case.output_size))
    return 2


def page_count(case: KernelCase) -> int:
    return first_page(case) + sum(math.ceil(request.length / case.block_size) for request in case.requests)


def shared_tokens(case: KernelCase) -> list[int]:
    """How many leading tokens each request has in common with the one that has the longest context."""
    return [request.context // case.block_size * case.block_size for request in case.requests]


def make_block_table(case: KernelCase) -> list[list[int]]:
    """As in vLLM, rows are as wide as a multiple of 128 tokens, and unused entries name the null page."""
    free = list(range(first_page(case), page_count(case)))
    if case.shuffled_pages:
        random.Random(case.seed).shuffle(free)
    rows = []
    for request in case.requests:
        count = math.ceil(request.length / case.block_size)
        rows.append(free[:count])
        del free[:count]
    if case.shared_pages:
        counts = [tokens // case.block_size for tokens in shared_tokens(case)]
        prefix = rows[counts.index(max(counts))]
        rows = [prefix[:count] + row[count:] for row, count in zip(rows, counts, strict=True)]
    if case.freed_pages:
        counts = [max(0, request.context - case.window + 1) // case.block_size for request in case.requests]
        rows = [[0] * count + row[count:] for row, count in zip(rows, counts, strict=True)]
    tokens = math.ceil(max(request.length for request in case.requests) / 128) * 128
    width = math.ceil(tokens / case.block_size)
    return [row + [0] * (width - len(row)) for row in rows + [[]] * case.padding]


def token_slots(case: KernelCase) -> list[list[int]]:
    """For each request, the slot of each of its tokens; -1 if its page has been freed."""
    size = case.block_size
    return [
        [page * size + offset if page else -1 for page in row for offset in range(size)][: request.length]
        for row, request in zip(make_block_table(case), case.requests, strict=False)
    ]


def new_token_slots(case: KernelCase) -> list[int]:
    """vLLM's slot mapping, in which padding is -1."""
    slots = zip(case.requests, token_slots(case), strict=True)
    return [slot for request, own in slots for slot in own[request.context :]] + [-1] * case.padding
