"""FlashAttention 2, 3 and 4, sparse FlashMLA, and the merging of partial results."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.references.caches import rows_of
from vllm_harness.inside.gpu.references.registry import NoReference, reference

_TILE_ROWS = 192  # the most that any of its kernels takes at once


class _Schedule(NamedTuple):
    """What a tensor of scheduler metadata was made for. The tensor itself holds our number for it."""

    words: int  # the real host code chooses which vectors it holds, and so its length
    tiles: list[int]  # of each sequence, at the fewest


_schedules: dict[int, _Schedule] = {}
_numbers = itertools.count(1 << 20)


def _tiles(starts: Tensor, group: int) -> list[int]:
    return [-(-count * group // _TILE_ROWS) for count in starts.diff().tolist()]


@reference(
    "_vllm_fa3_C::get_scheduler_metadata",
    ignores="batch_size max_seqlen_q max_seqlen_k headdim headdim_v qkv_dtype seqused_k page_size is_causal "
    "max_seqlen_k_new window_size_left window_size_right has_softcap num_splits pack_gqa sm_margin",
)
def scheduler_metadata(returned: Tensor, cu_seqlens_q: Tensor, num_heads: int, num_heads_k: int) -> None:
    returned.zero_()[:1] = number = next(_numbers)
    _schedules[number] = _Schedule(len(returned), _tiles(cu_seqlens_q, num_heads // num_heads_k))


def _misfit(metadata: Tensor, tiles: list[int]) -> str | None:
    """A graph keeps the kernel of its capture, which reads the vectors where that call would have them."""
    made = _schedules.get(int(metadata[0]))
    if made is None:
        return "a buffer that holds no scheduler metadata"
    if made.words != len(metadata):
        return f"scheduler metadata laid out in {made.words} words, where its kernel reads {len(metadata)}"
    if any(have < need for have, need in zip(made.tiles, tiles, strict=False)):
        return "scheduler metadata made for fewer queries or heads"
    return None


@reference(
    "_vllm_fa3_C::fwd", ignores="max_seqlen_k is_rotary_interleaved num_splits pack_gqa sm_margin cp_rank"
)
def flash_attention(
    returned: list[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    page_table: Tensor | None,
    max_seqlen_q: int,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    out: Tensor | None = None,
    q_v: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    alibi_slopes: Tensor | None = None,
) -> None:
    if cu_seqlens_q is None or cp_world_size > 1:
        raise NoReference("context parallelism" if cp_world_size > 1 else "sequences of one length")
    out, lse = returned[0] if out is None else out, returned[1]
    heads, kv_heads = q.shape[1], k.shape[-2]
    if scheduler_metadata is not None and (
        misfit := _misfit(scheduler_metadata, _tiles(cu_seqlens_q, heads // kv_heads))
    ):
        DEVICE.misuses.add(f"FlashAttention 3 was given {misfit}")
        out.copy_(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)))
        return
    # A host that is told of single queries drops the causal mask, and a graph keeps that choice.
    right = 0 if is_causal else window_size_right
    right = -1 if max_seqlen_q == 1 and window_size_left < 0 else right
    key_starts = [] if cu_seqlens_k is None else cu_seqlens_k.tolist()
    lengths = (cu_seqlens_k.diff() if seqused_k is None else seqused_k).tolist()  # type: ignore[union-attr]
    for index, (first, end) in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        if (end := min(end, len(q))) <= first:
            continue

        def descaled(rows: Tensor, scale: Tensor | None, index: int = index) -> Tensor:
            """As [KV head, member of its group, row, element]."""
            grouped = rows.float().unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
            return grouped if scale is None or rows.itemsize > 1 else grouped * scale[index].view(-1, 1, 1, 1)

        length = max(0, lengths[index])
        # Pages that lie before the window may have been given to another request.
        start = max(0, length - (end - first) - window_size_left) if window_size_left >= 0 else 0
        if page_table is None:
            keys, values = (item[key_starts[index] :][start:length] for item in (k, v))
        else:
            keys, values = (rows_of(item, page_table[index], start, length) for item in (k, v))
        keys, values = descaled(keys, k_descale), descaled(values, v_descale)
        scores = _times(descaled(q[first:end], q_descale), keys.mT)
        if q_v is not None:
            scores += _times(descaled(q_v[first:end], q_descale), values.mT)
        scores = scores.flatten(0, 1) * softmax_scale
        scores = softcap * (scores / softcap).tanh() if softcap > 0 else scores
        behind = torch.arange(length - end + first, length)[:, None] - start - torch.arange(keys.shape[2])
        if alibi_slopes is not None:
            scores -= alibi_slopes.expand(len(lengths), heads)[index, :, None, None] * behind.abs()
        hidden = ((behind < -right) & (right >= 0)) | ((behind > window_size_left) & (window_size_left >= 0))
        total = scores.masked_fill_(hidden, -torch.inf).logsumexp(2)
        total = total if s_aux is None else total.logaddexp(s_aux.float()[:, None])
        total = total.masked_fill(total == -torch.inf, torch.inf)  # as it marks a query that sees nothing
        weights = scores.sub_(total[..., None]).exp_().unflatten(0, (kv_heads, -1))
        out[first:end] = _times(weights, values).flatten(0, 1).transpose(0, 1)
        lse[:, first:end] = total


def _times(grouped: Tensor, shared: Tensor) -> Tensor:
    """Without a copy of `shared` for each member of a group."""
    return (grouped.flatten(1, 2) @ shared[:, 0]).unflatten(1, grouped.shape[1:3])


@reference("_vllm_fa2_C::varlen_fwd", ignores="max_seqlen_k p_dropout num_splits")
def flash_attention_2(
    returned: list[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
) -> None:
    lengths = (cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, max_seqlen_q)
    mask = (is_causal, window_size_left, window_size_right)
    flash_attention(
        returned, q, k, v, *lengths, softmax_scale, *mask, softcap, out, alibi_slopes=alibi_slopes
    )


@reference("vllm _flash_attn_fwd", ignores="max_seqlen_k num_splits return_lse out fp8_kv_dequant")
def flash_attention_4(
    returned: list[Tensor | None],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    softmax_scale: float,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool = False,
    softcap: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    learnable_sink: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> None:
    out, lse = returned[:2]
    assert out is not None
    lengths = (cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, max_seqlen_q)
    left, right = (-1 if size is None else size for size in (window_size_left, window_size_right))
    flash_attention(
        [out, torch.empty(q.shape[1], len(q)) if lse is None else lse],
        q,
        k,
        v,
        *lengths,
        softmax_scale,
        causal,
        left,
        right,
        softcap or 0.0,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        s_aux=learnable_sink,
    )


@reference("_flashmla_C::sparse_prefill_fwd", ignores="out_")
def sparse_latent_attention(
    returned: list[Tensor],
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int,
    attn_sink: Tensor | None,
    topk_length: Tensor | None,
) -> None:
    """Each query has a list of rows. The sink takes a share of the output, but not of the sums."""
    out, largest, totals = returned
    for at, listed in enumerate(indices[:, 0]):
        listed = listed if topk_length is None else listed[: int(topk_length[at])]
        rows = kv[listed[(listed >= 0) & (listed < len(kv))].long(), 0].float()
        scores = q[at].float() @ rows.T * sm_scale
        totals[at] = total = scores.logsumexp(1)
        largest[at] = scores.amax(1) if len(rows) else -torch.inf
        total = total if attn_sink is None else total.logaddexp(attn_sink)
        out[at] = (scores - total[:, None]).exp() @ rows[:, :d_v]


@reference("_C::merge_attn_states")
def merge(
    output: Tensor,
    output_lse: Tensor | None,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    prefill_tokens_with_context: int | None = None,
) -> None:
    totals = torch.stack([prefix_lse[:, : len(output)], suffix_lse[:, : len(output)]])
    totals = totals.masked_fill(totals.isinf(), -torch.inf)
    if prefill_tokens_with_context is not None:
        totals[0, :, prefill_tokens_with_context:] = -torch.inf
    weights = totals.softmax(0).nan_to_num().mT[..., None]
    parts = torch.stack([prefix_output[: len(output)], suffix_output[: len(output)]]).float()
    output.copy_((parts * weights).masked_fill(weights == 0, 0).sum(0))
    if output_lse is not None:
        output_lse[:, : len(output)] = totals.logsumexp(0)
