"""FlashAttention 2, 3 and 4."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.references.attention import Scoring, attend
from vllm_harness.gpu.references.caches import rows_of
from vllm_harness.gpu.references.layouts import Layout
from vllm_harness.gpu.references.registry import NoReference, first, reference, within
from vllm_harness.gpu.references.samples import BF16, Call, ints, normal

_TILE_ROWS = 192  # the most that any of FlashAttention 3's kernels takes at once
_BLOCK_ROWS = 128  # likewise for FlashAttention 2
_LAYOUT = Layout(follows="q k v q_v qv out page_table block_table q_descale k_descale v_descale alibi_slopes")


class _Schedule(NamedTuple):
    """What a tensor of scheduler metadata was made for. The tensor itself holds our number for it."""

    words: int  # the real host code chooses which vectors it holds, and so its length
    tiles: list[int]  # of each sequence, at the fewest


_schedules: dict[int, _Schedule] = {}
_numbers = itertools.count(1 << 20)


def _tiles(starts: Tensor, group: int) -> list[int]:
    return [-(-count * group // _TILE_ROWS) for count in starts.diff().tolist()]


def _metadata_sample() -> Call:
    shape = (2, 5, 40, 4, 2, 64, 64, BF16, ints([40, 9]), ints([0, 5, 6]), None, None, None, None, 16, 0)
    return Call(*shape, True, -1, -1, False, 0, None, 0)


@reference(
    "_vllm_fa3_C::get_scheduler_metadata",
    Layout(),
    _metadata_sample,
    ignores="batch_size max_seqlen_q max_seqlen_k headdim headdim_v qkv_dtype seqused_k page_size is_causal "
    "max_seqlen_k_new window_size_left window_size_right has_softcap num_splits pack_gqa sm_margin",
    compared=first(0),  # the sample of `fwd` goes through it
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


class _Batch(NamedTuple):
    """Tensors of [token, head, element], or of pages if there is a `table`."""

    q: Tensor
    k: Tensor
    v: Tensor
    query_starts: Tensor | None
    key_starts: Tensor | None
    lengths: Tensor | None
    table: Tensor | None
    q_v: Tensor | None = None  # a second query, which is scored against the values
    descales: Sequence[Tensor | None] = (None, None, None)


def _attend_to_batch(
    out: Tensor, lse: Tensor | None, batch: _Batch, scoring: Scoring, most_queries: float = math.inf
) -> None:
    q, k, v = batch[:3]
    if batch.query_starts is None or (batch.table is None and batch.key_starts is None):
        raise NoReference("sequences of one length")
    key_starts = [] if batch.key_starts is None else batch.key_starts.tolist()
    lengths = (batch.key_starts.diff() if batch.lengths is None else batch.lengths).tolist()  # type: ignore[union-attr]
    slopes = None if scoring.slopes is None else scoring.slopes.expand(len(lengths), q.shape[1])
    for index, (begin, end) in enumerate(itertools.pairwise(batch.query_starts.tolist())):
        if (end := min(end, len(q))) <= begin:
            continue
        length = max(0, lengths[index])
        start = scoring.first_key(end - begin, length)
        if batch.table is None:
            places = within(torch.arange(start, length) + key_starts[index], len(k), "k", "load")
            keys, values = k[places], v[places]
        else:
            keys, values = (rows_of(item, batch.table[index], start, length, "k") for item in (k, v))
        queries = q[begin:end] if batch.q_v is None else torch.cat([q[begin:end], batch.q_v[begin:end]], 2)
        queries, keys, values = (
            _descaled(rows, None if scales is None else scales[index])
            for rows, scales in zip((queries, keys, values), batch.descales, strict=True)
        )
        keys = keys if batch.q_v is None else torch.cat([keys, values], 2)
        rows, totals = attend(
            queries, keys, values, scoring._replace(slopes=None if slopes is None else slopes[index])
        )
        done = int(min(end - begin, most_queries))
        out[begin : begin + done] = rows[:done]
        if lse is not None:  # it marks a query that sees nothing with +inf
            lse[:, begin : begin + done] = totals[:, :done].nan_to_num(torch.nan, neginf=torch.inf)


def _descaled(rows: Tensor, scales: Tensor | None) -> Tensor:
    """There is one scale for each KV head."""
    if scales is None or rows.itemsize > 1:
        return rows
    return rows.float() * scales.repeat_interleave(rows.shape[1] // len(scales))[:, None]


def _paged_sample() -> dict[str, Any]:
    return {
        "q": normal(6, 4, 64),
        "k": normal(4, 16, 2, 64),
        "v": normal(4, 16, 2, 64),
        "cu_seqlens_q": ints([0, 5, 6]),
        "seqused_k": ints([40, 9]),
        "softmax_scale": 0.125,
        "max_seqlen_q": 5,
        "max_seqlen_k": 40,
    }


def _pages() -> Tensor:
    return ints([[2, 0, 3], [1, 0, 0]])


def _sample_of(operator: Any, **given: Any) -> Call:
    """Its schema has no defaults."""
    usual = {"bool": False, "int": 0, "float": 0.0}
    absent = {item.name: usual.get(str(item.type)) for item in operator.default._schema.arguments}
    return Call(**absent | _paged_sample() | {"is_causal": True, "window_size_right": -1} | given)


def _third_sample() -> Call:
    operators = torch.ops._vllm_fa3_C
    metadata = operators.get_scheduler_metadata(*_metadata_sample().args)
    own = {"page_table": _pages(), "scheduler_metadata": metadata, "window_size_left": -1, "cp_world_size": 1}
    return _sample_of(operators.fwd, **own)


@reference(
    "_vllm_fa3_C::fwd",
    _LAYOUT,
    _third_sample,
    ignores="is_rotary_interleaved num_splits pack_gqa sm_margin cp_rank",
    compared=first(2),
)
def flash_attention_3(
    returned: list[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    page_table: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int | None,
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
) -> None:
    """The host chooses the kernel's mask from the longest lengths that it is told, and a graph keeps that."""
    if cu_seqlens_q is None or cp_world_size > 1:
        raise NoReference("context parallelism" if cp_world_size > 1 else "sequences of one length")
    out = returned[0] if out is None else out
    if scheduler_metadata is not None and (
        misfit := _misfit(scheduler_metadata, _tiles(cu_seqlens_q, q.shape[1] // k.shape[-2]))
    ):
        DEVICE.log.misuses.add(f"FlashAttention 3 was given {misfit}")
        out.copy_(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)))
        return
    left = -1 if max_seqlen_k is not None and window_size_left >= max_seqlen_k - 1 else window_size_left
    right = _right_bound(is_causal, max_seqlen_q, left, window_size_right)
    batch = _Batch(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, q_v, (q_descale, k_descale, v_descale)
    )
    _attend_to_batch(out, returned[1], batch, Scoring(softmax_scale, left, right, softcap, s_aux))


def _right_bound(is_causal: bool, most_queries: int, left: int, right: int) -> int:
    """A host that is told of single queries drops the causal mask."""
    return -1 if most_queries == 1 and left < 0 else 0 if is_causal else right


@reference(
    "_vllm_fa2_C::varlen_fwd",
    _LAYOUT,
    lambda: _sample_of(
        torch.ops._vllm_fa2_C.varlen_fwd,
        block_table=_pages(),
        cu_seqlens_k=ints([0, 0, 0]),
        window_size_left=20,
    ),
    ignores="p_dropout num_splits",
    compared=first(2),
)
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
    max_seqlen_k: int,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
) -> None:
    """Its grid is sized by `max_seqlen_q`, and it drops a window that is no less than `max_seqlen_k`."""
    left, right = (-1 if size >= max_seqlen_k else size for size in (window_size_left, window_size_right))
    right = _right_bound(is_causal, max_seqlen_q, left, right)
    _attend_to_batch(
        returned[0] if out is None else out,
        returned[1],
        _Batch(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table),
        Scoring(softmax_scale, left, right, softcap, slopes=alibi_slopes),
        -(-max_seqlen_q // _BLOCK_ROWS) * _BLOCK_ROWS,
    )


@reference(
    "FlashAttention 4",
    _LAYOUT,
    lambda: Call(**_paged_sample(), page_table=_pages(), causal=True, return_lse=True),
    ignores="max_seqlen_q max_seqlen_k min_seqlen_k num_splits pack_gqa tile_mn return_lse out lse out_dtype "
    "fp8_kv_dequant scheduler_metadata seqlen_k_per_split disable_scheduler_metadata config",
    compared=first(2),
)
def flash_attention_4(
    returned: list[Tensor | None],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    softmax_scale: float | None = None,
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
    compile_only: bool = False,
) -> None:
    if compile_only:
        return
    out, lse = returned[:2]
    assert out is not None
    left, right = (-1 if size is None else size for size in (window_size_left, window_size_right))
    scale = softmax_scale or (q.shape[-1] + (0 if qv is None else qv.shape[-1])) ** -0.5
    batch = _Batch(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, qv, (q_descale, k_descale, v_descale)
    )
    _attend_to_batch(
        out, lse, batch, Scoring(scale, left, 0 if causal else right, softcap or 0.0, learnable_sink)
    )
