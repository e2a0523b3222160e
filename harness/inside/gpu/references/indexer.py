"""The indexer of sparse attention: its cache of 8-bit keys, its scores, and the choice of the best."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from vllm_harness.inside.gpu.references.quantized import narrowed
from vllm_harness.inside.gpu.references.registry import NoReference, reference

_FP8, _SCALE_BYTES = torch.float8_e4m3fn, 4


def _parts(cache: Tensor) -> tuple[Tensor, Tensor]:
    """A page holds the keys of all its tokens, and then a scale for each."""
    pages, size, width = len(cache), cache.shape[1], cache.shape[-1] - _SCALE_BYTES
    whole = cache.view(torch.uint8).view(pages, -1)
    return whole[:, : size * width].view(pages, size, width), whole[:, size * width :].view(torch.float32)


def _read(cache: Tensor, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
    size = cache.shape[1]
    places = torch.arange(max(0, min(length, len(pages) * size)))
    keys, scales = (part[pages[places // size].long() % len(cache), places % size] for part in _parts(cache))
    return keys, scales


@reference("_C_cache_ops::indexer_k_quant_and_cache")
def write(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, kv_cache_dtype: str
) -> None:
    if quant_block_size != k.shape[1]:
        raise NoReference("several scales for a key")
    live = (slot_mapping[: len(k)] >= 0).nonzero()[:, 0]
    rows, slots, size = k[live].float(), slot_mapping[live], kv_cache.shape[1]
    scale = rows.abs().amax(1).clamp(min=1e-4) / torch.finfo(_FP8).max
    scale = scale.log2().ceil().exp2() if kv_cache_dtype == "ue8m0" else scale
    (keys, scales), where = _parts(kv_cache), (slots // size % len(kv_cache), slots % size)
    keys[where], scales[where] = narrowed(rows / scale[:, None], _FP8).view(torch.uint8), scale


@reference("_C_cache_ops::cp_gather_indexer_k_quant_cache")
def gather(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
) -> None:
    for pages, (first, end) in zip(block_table, itertools.pairwise(cu_seq_lens.tolist()), strict=False):
        keys, scales = _read(kv_cache, pages, min(end, len(dst_k)) - first)
        dst_k.view(torch.uint8)[first:][: len(keys)] = keys
        dst_scale.view(torch.float32).view(-1)[first:][: len(keys)] = scales


def _scores(query: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    return weights.float() @ (query.float() @ keys.view(_FP8).float().T).relu() * scales


@reference("deep_gemm::fp8_fp4_mqa_logits", ignores="logits_dtype schedule_meta")
def score(
    returned: Tensor,
    q: Tensor,
    kv: Tensor,
    kv_sf: Tensor,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int,
) -> None:
    """With a longest row given, each row starts at its own first key."""
    for row, (first, end) in enumerate(
        zip(cu_seq_len_k_start.tolist(), cu_seq_len_k_end.tolist(), strict=True)
    ):
        scores = _scores(q[row], weights[row], kv[first:end], kv_sf.flatten()[first:end])
        place = returned[row, 0 if max_seqlen_k else first :][: len(scores)]
        place.copy_(scores[: len(place)])


@reference("deep_gemm::get_paged_mqa_logits_metadata", ignores="context_lens block_kv num_sms indices")
def schedule(returned: Tensor) -> None:
    """It only shares the work out."""
    returned.zero_()


@reference("deep_gemm::fp8_fp4_paged_mqa_logits", ignores="schedule_meta max_context_len logits_dtype")
def score_pages(
    returned: Tensor, q: Tensor, kv_cache: Tensor, weights: Tensor, context_lens: Tensor, block_table: Tensor
) -> None:
    steps = q.shape[1]
    lengths = context_lens if context_lens.dim() > 1 else context_lens[:, None] + torch.arange(1 - steps, 1)
    for row, length in enumerate(lengths.flatten().tolist()):
        keys, scales = _read(kv_cache, block_table[row // steps], min(length, returned.shape[1]))
        returned[row, : len(keys)] = _scores(q[row // steps, row % steps], weights[row], keys, scales)


def _choose(scores: Tensor, into: Tensor) -> None:
    """A row that is short enough is kept whole and in order, without a look at its scores."""
    chosen = torch.arange(len(scores)) if len(scores) <= len(into) else scores.topk(len(into)).indices
    into.fill_(-1)[: len(chosen)] = chosen


@reference("_C::top_k_per_row_prefill", ignores="stride0 stride1")
def best_in_ranges(
    logits: Tensor, rowStarts: Tensor, rowEnds: Tensor, indices: Tensor, numRows: int, topK: int
) -> None:
    for row in range(numRows):
        _choose(logits[row, int(rowStarts[row]) : max(0, int(rowEnds[row]))], indices[row, :topK])


@reference("_C::cooperative_topk", "_C::persistent_topk", ignores="workspace max_seq_len")
def best_of_the_first(logits: Tensor, lengths: Tensor, output: Tensor, k: int) -> None:
    for row, length in enumerate(lengths.flatten().tolist()[: len(logits)]):
        _choose(logits[row, : max(0, length)], output[row, :k])
