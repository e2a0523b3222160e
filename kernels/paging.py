"""Which page holds which token."""

from __future__ import annotations

import math
import random

import torch

from vllm_harness.kernels.memory import first_page
from vllm_harness.kernels.problem import Tensor, shared_tokens
from vllm_harness.strategies.kernel_case import KernelCase


def page_count(case: KernelCase) -> int:
    return first_page(case) + sum(math.ceil(request.length / case.block_size) for request in case.requests)


def make_block_table(case: KernelCase) -> Tensor:
    """As in vLLM, rows are as wide as a multiple of 128 tokens, and unused entries name the null page."""
    free = list(range(first_page(case), page_count(case)))
    if case.shuffled_pages:
        random.Random(case.seed).shuffle(free)
    tokens = math.ceil(max(request.length for request in case.requests) / 128) * 128
    table = torch.zeros(
        len(case.requests) + case.padding, math.ceil(tokens / case.block_size), dtype=torch.int32
    )
    for row, request in zip(table, case.requests, strict=False):
        count = math.ceil(request.length / case.block_size)
        row[:count], free = torch.tensor(free[:count]), free[count:]
    if case.shared_pages:
        counts = shared_tokens(case)
        prefix = table[counts.index(max(counts))].clone()
        for row, count in zip(table, counts, strict=False):
            row[: count // case.block_size] = prefix[: count // case.block_size]
    if case.freed_pages:
        for row, request in zip(table, case.requests, strict=False):
            row[: max(0, request.context - case.window + 1) // case.block_size] = 0
    return table


def token_slots(case: KernelCase, table: Tensor) -> list[Tensor]:
    """For each request, the slot of each of its tokens; -1 if its page has been freed."""
    slots = []
    for row, request in zip(table, case.requests, strict=False):
        positions = torch.arange(request.length, device=table.device)
        pages = row[positions // case.block_size].long()
        slots.append(torch.where(pages == 0, -1, pages * case.block_size + positions % case.block_size))
    return slots
