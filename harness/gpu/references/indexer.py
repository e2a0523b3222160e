"""The indexer of sparse attention: its cache of 8-bit keys, its scores, and the choice of the best."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_harness.gpu.references.layouts import DENSE, Layout, leading
from vllm_harness.gpu.references.quantized import narrowed
from vllm_harness.gpu.references.registry import NoReference, first, reference, within
from vllm_harness.gpu.references.samples import FP8, Call, ints, normal, positive, zeros

_SCALE_BYTES = 4


def _parts(cache: Tensor) -> tuple[Tensor, Tensor]:
    """A page holds the keys of all its tokens, and then a scale for each."""
    pages, size, width = len(cache), cache.shape[1], cache.shape[-1] - _SCALE_BYTES
    whole = cache.view(torch.uint8).view(pages, -1)
    return whole[:, : size * width].view(pages, size, width), whole[:, size * width :].view(torch.float32)


def _read(cache: Tensor, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
    size = cache.shape[1]
    places = torch.arange(max(0, min(length, len(pages) * size)))
    numbers = within(pages[places // size], len(cache), "kv_cache", "load")
    keys, scales = (part[numbers, places % size] for part in _parts(cache))
    return keys, scales


def _cache() -> Tensor:
    keys, scales = normal(4, 64 * 128, dtype=FP8), positive(4, 64)
    return torch.cat([keys.view(torch.uint8), scales.view(torch.uint8)], 1).view(4, 64, 132)


@reference(
    "_C_cache_ops::indexer_k_quant_and_cache",
    Layout("0.36.0", k=DENSE, kv_cache=leading(1)),
    lambda: Call(normal(3, 128), _cache(), ints([70, -1, 3], torch.int64), 128, "ue8m0"),
)
def write(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, kv_cache_dtype: str
) -> None:
    if quant_block_size != k.shape[1]:
        raise NoReference("several scales for a key")
    live = (slot_mapping[: len(k)] >= 0).nonzero()[:, 0]
    rows, slots, size = k[live].float(), slot_mapping[live], kv_cache.shape[1]
    scale = rows.abs().amax(1).clamp(min=1e-4) / torch.finfo(FP8).max
    scale = scale.log2().ceil().exp2() if kv_cache_dtype == "ue8m0" else scale
    (keys, scales), where = (
        _parts(kv_cache),
        (within(slots // size, len(kv_cache), "kv_cache", "store"), slots % size),
    )
    keys[where], scales[where] = narrowed(rows / scale[:, None], FP8).view(torch.uint8), scale


@reference(
    "_C_cache_ops::cp_gather_indexer_k_quant_cache",
    Layout("0.36.0", kv_cache=leading(1), dst_k=leading(1), block_table=DENSE),
    lambda: Call(
        _cache(),
        zeros(70, 128, dtype=torch.uint8),
        zeros(70, 4, dtype=torch.uint8),
        ints([[2, 0]]),
        ints([0, 70]),
    ),
)
def gather(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
) -> None:
    for pages, (begin, end) in zip(block_table, itertools.pairwise(cu_seq_lens.tolist()), strict=False):
        keys, scales = _read(kv_cache, pages, min(end, len(dst_k)) - begin)
        dst_k.view(torch.uint8)[begin:][: len(keys)] = keys
        dst_scale.view(torch.float32).view(-1)[begin:][: len(keys)] = scales


def _scores(query: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    return weights.float() @ (query.float() @ keys.view(FP8).float().T).relu() * scales


@reference(
    "deep_gemm::fp8_fp4_mqa_logits",
    Layout(follows="weights"),
    lambda: Call(
        *(
            normal(4, 64, 128, dtype=FP8),
            None,
            normal(256, 128, dtype=FP8),
            positive(256),
            positive(4, 64, scale=0.01),
        ),
        *(ints([0] * 4), ints([256] * 4), 256),
    ),
    ignores="logits_dtype schedule_meta",
)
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
    for row, (begin, end) in enumerate(
        zip(cu_seq_len_k_start.tolist(), cu_seq_len_k_end.tolist(), strict=True)
    ):
        scores = _scores(q[row], weights[row], kv[begin:end], kv_sf.flatten()[begin:end])
        place = returned[row, 0 if max_seqlen_k else begin :][: len(scores)]
        place.copy_(scores[: len(place)])


def _schedule_sample() -> Call:
    return Call(ints([[128], [128]]), 64, torch.cuda.get_device_properties().multi_processor_count)


@reference(
    "deep_gemm::get_paged_mqa_logits_metadata",
    Layout(),
    _schedule_sample,
    ignores="context_lens block_kv num_sms indices",
    compared=first(0),  # the sample of the scores goes through it
)
def schedule(returned: Tensor) -> None:
    """It only shares the work out."""
    returned.zero_()


def _paged_sample() -> Call:
    plan = torch.ops.deep_gemm.get_paged_mqa_logits_metadata(*(given := _schedule_sample().args))
    query, weights = normal(2, 1, 64, 128, dtype=FP8), positive(2, 64, scale=0.01)
    return Call(query, None, _cache()[:, :, None], weights, given[0], ints([[2, 0], [1, 3]]), plan, 128)


@reference(
    "deep_gemm::fp8_fp4_paged_mqa_logits",
    Layout(follows="kv_cache weights block_table"),
    _paged_sample,
    ignores="schedule_meta max_context_len logits_dtype",
    compared=first(1),
)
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


def _in_any_order(place: int) -> Callable[[list[Tensor]], list[Tensor]]:
    return lambda tensors: [tensors[place].sort().values]


def _scored() -> Tensor:
    return normal(2, 4096, dtype=torch.float32)


@reference(
    "_C::top_k_per_row_prefill",
    Layout(follows="logits"),
    lambda: Call(
        _scored(), ints([0, 8]), ints([4096, 100]), zeros(2, 512, dtype=torch.int32), 2, 4096, 1, 512
    ),
    ignores="stride0 stride1",
    compared=_in_any_order(3),
)
def best_in_ranges(
    logits: Tensor, rowStarts: Tensor, rowEnds: Tensor, indices: Tensor, numRows: int, topK: int
) -> None:
    for row in range(numRows):
        _choose(logits[row, int(rowStarts[row]) : max(0, int(rowEnds[row]))], indices[row, :topK])


@reference(
    "_C::top_k_per_row_decode",
    Layout(follows="logits"),
    lambda: Call(_scored(), 2, ints([4000]), zeros(2, 512, dtype=torch.int32), 2, 4096, 1, 512),
    ignores="stride0 stride1",
    compared=_in_any_order(2),
)
def best_for_drafts(
    logits: Tensor, next_n: int, seq_lens: Tensor, indices: Tensor, numRows: int, topK: int
) -> None:
    lengths = seq_lens if seq_lens.dim() > 1 else seq_lens[:, None] + torch.arange(1 - next_n, 1)
    best_of_the_first(logits[:numRows], lengths, indices, topK)


def _first_sample() -> Call:
    room = zeros(1 << 20, dtype=torch.uint8)
    return Call(_scored(), ints([4096, 100]), zeros(2, 512, dtype=torch.int32), room, 512, 4096)


@reference(
    "_C::cooperative_topk",
    Layout(follows="logits"),
    _first_sample,
    ignores="workspace max_seq_len",
    compared=_in_any_order(2),
)
@reference(
    "_C::persistent_topk",
    Layout(follows="logits"),
    _first_sample,
    ignores="workspace max_seq_len",
    compared=_in_any_order(2),
)
def best_of_the_first(logits: Tensor, lengths: Tensor, output: Tensor, k: int) -> None:
    for row, length in enumerate(lengths.flatten().tolist()[: len(logits)]):
        _choose(logits[row, : max(0, length)], output[row, :k])
