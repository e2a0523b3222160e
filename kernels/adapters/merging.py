"""Kernels that combine attention over parts of the keys. The parts come from the reference."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_harness.kernels.adapters.target import call, find
from vllm_harness.kernels.batch import Batch
from vllm_harness.kernels.reference import attend
from vllm_harness.strategies.kernel.case import Request


def _partial(
    batch: Batch, name: str, among: Callable[[Request, Tensor], Tensor], empty: float
) -> tuple[Tensor, Tensor]:
    """Attention over the keys that `among` picks by position. A query that sees none gets `empty`."""
    outputs, lses = [], []
    for request, sequence in zip(batch.case.requests, batch.sequences, strict=True):
        picked = among(request, torch.arange(request.length, device=batch.device))
        part = attend(batch.case, request, sequence, among=picked)
        outputs.append(part.output.nan_to_num(nan=empty).to(batch.dtype))
        lses.append(part.lse.float())
    return batch.rows(name, outputs), torch.cat(lses)


def merge(batch: Batch) -> Tensor:
    """As MLA's prefill does: the chunks of context are merged one by one, and then the new tokens."""
    case = batch.case
    merge_states = find("merge_attn_states", "vllm.v1.attention.ops.triton_merge_attn_states")
    chunk_size = max(1, math.ceil(max(request.context for request in case.requests) / case.splits))

    def state(among: Callable[[Request, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        output, lse = _partial(batch, "a partial output", among, empty=0)
        if case.mode == "infinite_lse":  # FlashAttention 2's mark of an empty row
            lse = lse.nan_to_num(neginf=math.inf)
        return output, batch.watch("a partial lse", lse.T.contiguous())

    def chunk(number: int) -> tuple[Tensor, Tensor]:
        return state(lambda request, key: (key < request.context) & (key // chunk_size == number))

    def merged(
        output: Tensor, prefix: tuple[Tensor, Tensor], suffix: tuple[Tensor, Tensor], **options: object
    ) -> tuple[Tensor, Tensor]:
        lse = batch.scratch(case.heads, batch.tokens)
        call(merge_states, output=output, output_lse=lse, **_halves(prefix, suffix), **options)
        return output, lse

    context = chunk(0)
    for number in range(1, case.splits):
        like = context[0]
        context = merged(
            like.new_empty_strided(like.shape, like.stride()).fill_(math.nan), context, chunk(number)
        )
    # Callers put the requests that have context first, and say where those end.
    last = max((index for index, request in enumerate(case.requests) if request.context), default=-1)
    with_context = int(batch.query_start[last + 1])
    new = state(lambda request, key: key >= request.context)
    options = {"prefill_tokens_with_context": with_context, "output_scale": batch.output_scale}
    return merged(batch.output, context, new, **options)[1].T


def _halves(prefix: tuple[Tensor, Tensor], suffix: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    return {
        "prefix_output": prefix[0],
        "prefix_lse": prefix[1],
        "suffix_output": suffix[0],
        "suffix_lse": suffix[1],
    }


def cp_correction(batch: Batch) -> Tensor:
    """Pages go to the ranks in turn. Each corrects its own output in place, and the outputs are added."""
    case = batch.case
    correct = find("correct_attn_out", "vllm.v1.attention.ops.dcp", "vllm.v1.attention.ops.common")
    unit = math.log(2) if case.mode == "base2_lse" else 1

    def shard(rank: int) -> tuple[Tensor, Tensor]:
        # The decode kernel leaves NaN for a rank that holds no key.
        empty = math.nan if case.nan_filler else 0
        return _partial(
            batch, "an output", lambda _, key: key // case.block_size % case.splits == rank, empty
        )

    outputs, lses = zip(*map(shard, range(case.splits)), strict=True)
    gathered = batch.watch("lses", torch.stack(lses) / unit)
    total = 0
    for rank, original in enumerate(outputs):
        output = original.new_empty_strided(original.shape, original.stride()).copy_(original)
        output, lse = call(
            correct, out=output, lses=gathered, cp_rank=rank, ctx=None, is_lse_base_on_e=unit == 1
        )
        total += output.double()
    batch.output.copy_(total)
    return lse * unit
