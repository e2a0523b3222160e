"""FlashInfer's attention: its planned wrappers, and TensorRT-LLM's kernels, the default on Blackwell."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from vllm_harness.gpu.references.attention import Scoring, attend
from vllm_harness.gpu.references.caches import rows_of
from vllm_harness.gpu.references.layouts import Layout
from vllm_harness.gpu.references.quantized import narrowed
from vllm_harness.gpu.references.registry import NoReference, first, reference, within
from vllm_harness.gpu.references.samples import BF16, Call, ints, normal, zeros

Scale: TypeAlias = Tensor | float
Result: TypeAlias = Tensor | list[Tensor]  # the output, or that and the log-sum-exp
_LAYOUT = Layout(follows="q k v query key value paged_kv_cache kv_cache block_tables")
_OUTPUTS = "out lse return_lse out_dtype enable_pdl workspace_buffer multi_ctas_kv_counter_buffer"


def _by_token(cache: Tensor | list[Tensor], layout: str) -> list[Tensor]:
    """Return the keys and values as [page, token, head, element]. A cache of one part holds both."""
    parts = cache.unbind(1) if isinstance(cache, Tensor) else cache
    if any(part.dtype == torch.uint8 for part in parts):
        raise NoReference("an NVFP4 cache")
    return [part.transpose(1, 2) if layout == "HND" else part for part in (parts[0], parts[-1])]


def _write(
    returned: Result,
    queries: Tensor,
    starts: Sequence[int],
    keys_of: Callable[[int, int], Sequence[Tensor]],
    scoring: Scoring,
    factor: Scale,
    lse_unit: float = math.log(2),
) -> None:
    """`keys_of` gives a sequence's keys and values, from its number and its count of queries."""
    out, *lse = returned if isinstance(returned, list) else [returned]
    if not isinstance(out, Tensor):
        raise NoReference("an NVFP4 output")
    out = out.view(len(queries), *out.shape[-2:])
    for index, (begin, end) in enumerate(itertools.pairwise(starts)):
        if end > begin:
            keys, values = keys_of(index, end - begin)
            rows, totals = attend(queries[begin:end], keys, values, scoring)
            out[begin:end] = narrowed(rows * factor, out.dtype)
            for item in lse:
                item.view(out.shape[:2])[begin:end] = totals.T / lse_unit


def _paged(
    caches: list[Tensor], pages: Sequence[Tensor], lengths: Sequence[int], scoring: Scoring
) -> Callable[[int, int], list[Tensor]]:
    def keys_of(index: int, queries: int) -> list[Tensor]:
        start = scoring.first_key(queries, lengths[index])
        return [rows_of(cache, pages[index], start, lengths[index], "kv_cache") for cache in caches]

    return keys_of


def _planned_scoring(
    q: Tensor,
    scale: float | None,
    scales: Sequence[Scale | None],
    left: int,
    causal: bool,
    cap: float | None,
    encoding: str,
) -> Scoring:
    if encoding != "NONE":
        raise NoReference(f"the position encoding {encoding}")
    factor = math.prod(float(item) for item in scales if item is not None)
    return Scoring(factor * (scale or q.shape[-1] ** -0.5), left, 0 if causal else -1, cap or 0.0)


def _wrapper(kind: str) -> Any:
    import flashinfer

    return getattr(flashinfer, kind)(zeros(1 << 27, dtype=torch.uint8), "NHD")


def _paged_sample(kind: str, *, queries: int) -> Call:
    wrapper, pages = _wrapper(kind), (ints([0, 3, 4]), ints([2, 0, 3, 1]), ints([8, 9]), 4, 2, 64, 16)
    if queries > 2:
        wrapper.plan(ints([0, queries - 1, queries]), *pages, causal=True, window_left=20, q_data_type=BF16)
    else:
        wrapper.plan(*pages, q_data_type=BF16)
    return Call(wrapper, normal(queries, 4, 64), normal(4, 2, 16, 2, 64), return_lse=True)


@reference(
    "flashinfer.prefill:BatchPrefillWithPagedKVCacheWrapper.run",
    _LAYOUT,
    functools.partial(_paged_sample, "BatchPrefillWithPagedKVCacheWrapper", queries=6),
    ignores=_OUTPUTS,
)
def prefill(
    returned: Result,
    q: Tensor,
    paged_kv_cache: Tensor | list[Tensor],
    own_paged_kv_indptr_buf: Tensor,
    own_paged_kv_indices_buf: Tensor,
    own_paged_kv_last_page_len_buf: Tensor,
    own_kv_layout: str,
    own_sm_scale: float | None,
    own_window_left: int,
    own_logits_soft_cap: float | None,
    own_pos_encoding_mode: str,
    own_qo_indptr_buf: Tensor | None = None,
    own_causal: bool = True,
    own_custom_mask_buf: Tensor | None = None,
    own_jit_module: object = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    window_left: int | None = None,
    lse_base: str = "log2",
) -> None:
    if own_custom_mask_buf is not None or own_jit_module is not None:
        raise NoReference("a mask or a kernel of its own")
    caches, left = (
        _by_token(paged_kv_cache, own_kv_layout),
        own_window_left if window_left is None else window_left,
    )
    scoring = _planned_scoring(
        q, own_sm_scale, (q_scale, k_scale), left, own_causal, own_logits_soft_cap, own_pos_encoding_mode
    )
    last = own_paged_kv_last_page_len_buf.tolist()
    bounds = itertools.pairwise(own_paged_kv_indptr_buf[: len(last) + 1].tolist())
    pages = [own_paged_kv_indices_buf[begin:end] for begin, end in bounds]
    lengths = [
        len(own) and (len(own) - 1) * caches[0].shape[1] + rest for own, rest in zip(pages, last, strict=True)
    ]
    starts = (
        range(0, len(q) + 1, len(q) // len(last)) if own_qo_indptr_buf is None else own_qo_indptr_buf.tolist()
    )
    keys_of, unit = _paged(caches, pages, lengths, scoring), math.log(2) if lse_base == "log2" else 1.0
    _write(returned, q, starts, keys_of, scoring, 1.0 if v_scale is None else v_scale, unit)


# A decode has the same number of queries for each sequence.
reference(
    "flashinfer.decode:BatchDecodeWithPagedKVCacheWrapper.run",
    _LAYOUT,
    functools.partial(_paged_sample, "BatchDecodeWithPagedKVCacheWrapper", queries=2),
    ignores=f"{_OUTPUTS} q_len_per_req",
)(prefill)


def _ragged_sample() -> Call:
    wrapper = _wrapper("BatchPrefillWithRaggedKVCacheWrapper")
    wrapper.plan(ints([0, 5, 6]), ints([0, 9, 12]), 4, 2, 64, causal=True, q_data_type=BF16)
    return Call(wrapper, normal(6, 4, 64), normal(12, 2, 64), normal(12, 2, 64), return_lse=True)


def _ragged(k: Tensor, v: Tensor, starts: Tensor) -> Callable[[int, int], list[Tensor]]:
    def keys_of(index: int, _queries: int) -> list[Tensor]:
        places = within(torch.arange(*starts[index : index + 2].tolist()), len(k), "k", "load")
        return [k[places], v[places]]

    return keys_of


@reference(
    "flashinfer.prefill:BatchPrefillWithRaggedKVCacheWrapper.run", _LAYOUT, _ragged_sample, ignores=_OUTPUTS
)
def ragged_prefill(
    returned: Result,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    own_qo_indptr_buf: Tensor,
    own_kv_indptr_buf: Tensor,
    own_kv_layout: str,
    own_sm_scale: float | None,
    own_window_left: int,
    own_logits_soft_cap: float | None,
    own_pos_encoding_mode: str,
    own_causal: bool,
    own_custom_mask_buf: Tensor | None = None,
    own_jit_module: object = None,
    lse_base: str = "log2",
) -> None:
    if own_custom_mask_buf is not None or own_jit_module is not None or own_kv_layout != "NHD":
        raise NoReference("a mask, a kernel or a layout of its own")
    scoring = _planned_scoring(
        q, own_sm_scale, (), own_window_left, own_causal, own_logits_soft_cap, own_pos_encoding_mode
    )
    unit = math.log(2) if lse_base == "log2" else 1.0
    _write(returned, q, own_qo_indptr_buf.tolist(), _ragged(k, v, own_kv_indptr_buf), scoring, 1.0, unit)


def _tabled_sample(queries: int, **more: Any) -> Call:
    usual: dict[str, Any] = {"query": normal(queries, 4, 64), "kv_cache": normal(4, 2, 2, 16, 64)}
    usual |= {"workspace_buffer": zeros(1 << 27, dtype=torch.uint8), "bmm1_scale": 0.125, "bmm2_scale": 1.0}
    usual |= {"block_tables": ints([[2, 0, 3], [1, 0, 0]]), "seq_lens": ints([40, 9])}
    return Call(**usual | more)


@reference(
    "flashinfer.prefill:trtllm_batch_context_with_kv_cache",
    _LAYOUT,
    lambda: _tabled_sample(
        6,
        max_q_len=5,
        max_kv_len=40,
        batch_size=2,
        cum_seq_lens_q=ints([0, 5, 6]),
        cum_seq_lens_kv=ints([0, 40, 49]),
    ),
    ignores=f"{_OUTPUTS} max_q_len max_kv_len batch_size cum_seq_lens_kv backend",
    compared=first(1),
)
@reference(
    "flashinfer.decode:trtllm_batch_decode_with_kv_cache",
    _LAYOUT,
    lambda: _tabled_sample(2, max_seq_len=40),
    ignores=f"{_OUTPUTS} max_q_len max_seq_len backend bf16q_fp8kv_transform_mode length_aware_schedule",
    compared=first(1),
)
def tabled(
    returned: Result,
    query: Tensor,
    kv_cache: Tensor | list[Tensor],
    block_tables: Tensor,
    seq_lens: Tensor,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    window_left: int = -1,
    sinks: Tensor | None = None,
    kv_layout: str = "HND",
    q_len_per_req: int | None = 1,
    cum_seq_lens_q: Tensor | None = None,
    causal: bool = True,
    uses_shared_paged_kv_idx: bool = True,
) -> None:
    if not uses_shared_paged_kv_idx:
        raise NoReference("separate pages for keys and values")
    scoring = Scoring(float(bmm1_scale), window_left, 0 if causal else -1, sinks=sinks)
    starts = (
        range(0, len(query) + 1, q_len_per_req or 1) if cum_seq_lens_q is None else cum_seq_lens_q.tolist()
    )
    keys_of = _paged(_by_token(kv_cache, kv_layout), block_tables, seq_lens.tolist(), scoring)
    _write(returned, query, starts, keys_of, scoring, bmm2_scale)


@reference(
    "flashinfer.mla._core:trtllm_batch_decode_with_kv_cache_mla",
    _LAYOUT,
    lambda: _tabled_sample(
        2,
        query=normal(2, 1, 16, 576),
        kv_cache=normal(4, 1, 32, 576),
        block_tables=ints([[2, 0, 3, 0], [1] * 4]),
        qk_nope_head_dim=128,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        max_seq_len=40,
    ),
    ignores=f"{_OUTPUTS} qk_nope_head_dim qk_rope_head_dim max_seq_len max_q_len backend "
    "is_var_seq cute_dsl_impl",
    compared=first(1),
)
def latent_decode(
    returned: Result,
    query: Tensor,
    kv_cache: Tensor,
    kv_lora_rank: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
) -> None:
    """`query` is [sequence, token, head, element]. The start of each key is its value."""
    if isinstance(returned, list):
        raise NoReference("a log-sum-exp")
    keys = kv_cache if kv_cache.dim() == 4 else kv_cache[:, None]
    caches, scales = [keys, keys[..., :kv_lora_rank]], (bmm1_scale, bmm2_scale)
    tabled(
        returned, query.flatten(0, 1), caches, block_tables, seq_lens, *scales, q_len_per_req=query.shape[1]
    )


@reference(
    "flashinfer.prefill:trtllm_ragged_attention_deepseek",
    _LAYOUT,
    lambda: Call(
        *(
            normal(6, 4, 192),
            normal(12, 4, 192),
            normal(12, 4, 128),
            zeros(1 << 27, dtype=torch.uint8),
            ints([9, 3]),
        ),
        *(5, 9, 0.07, 1.0, 1.0, 2, -1, ints([0, 5, 6]), ints([0, 9, 12]), False, True, True),
    ),
    ignores=f"{_OUTPUTS} seq_lens max_q_len max_kv_len o_sf_scale batch_size backend "
    "q_seq_lens_cpu kv_seq_lens_cpu skip_all_rows_active_check",
    compared=first(2),
)
def latent_prefill(
    returned: Result,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bmm1_scale: Scale,
    bmm2_scale: Scale,
    window_left: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    is_causal: bool,
    attention_sinks: Tensor | None = None,
) -> None:
    scoring = Scoring(float(bmm1_scale), window_left, 0 if is_causal else -1, sinks=attention_sinks)
    _write(
        returned, query, cum_seq_lens_q.tolist(), _ragged(key, value, cum_seq_lens_kv), scoring, bmm2_scale
    )
