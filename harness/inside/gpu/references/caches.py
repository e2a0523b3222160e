"""Writes to and reads from the paged cache."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from vllm_harness.inside.gpu.references.quantized import narrowed
from vllm_harness.inside.gpu.references.registry import NoReference, reference

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def rows_of(cache: Tensor, pages: Tensor, start: int, end: int) -> Tensor:
    """A page number that is out of range gives some other page, as it would give other memory on a GPU."""
    places, size = torch.arange(start, min(end, len(pages) * cache.shape[1])), cache.shape[1]
    return _bits(cache)[pages[places // size].long() % len(cache), places % size].view(cache.dtype)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.itemsize])


def _format(name: str) -> torch.dtype | None:
    """None for a cache that takes the bytes as they come."""
    if name not in (*_FP8, "auto", "float16", "bfloat16"):
        raise NoReference(f"a {name} cache")
    return _FP8.get(name)


def _store(rows: Tensor, cache: Tensor, slots: Tensor, format_name: str, scale: Tensor | None) -> None:
    live = (slots[: len(rows)] >= 0).nonzero()[:, 0]
    rows, slots = _bits(rows)[live].view(rows.dtype), slots[live]
    if kind := _format(format_name):
        rows = narrowed(rows.float() / (1 if scale is None else scale.view(-1, 1)), kind)
    if rows.itemsize != cache.itemsize:
        raise NoReference("a cache of another width than its rows")
    _bits(cache)[slots // cache.shape[1] % len(cache), slots % cache.shape[1]] = _bits(rows)


@reference("_C_cache_ops::reshape_and_cache_flash")
def write(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    _store(key, key_cache, slot_mapping, kv_cache_dtype, k_scale)
    _store(value, value_cache, slot_mapping, kv_cache_dtype, v_scale)


@reference("_C_cache_ops::concat_and_cache_mla")
def write_latent(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    _store(torch.cat([kv_c, k_pe], 1), kv_cache, slot_mapping, kv_cache_dtype, None if skip_scale else scale)


@reference("_C_cache_ops::concat_mla_q")
def join_query(ql_nope: Tensor, q_pe: Tensor, q_out: Tensor) -> None:
    q_out[:, : q_pe.shape[1]] = torch.cat([ql_nope, q_pe], -1)  # it may have heads that only pad


@reference(
    "_C_cache_ops::gather_and_maybe_dequant_cache",
    "_C_cache_ops::cp_gather_cache",
    ignores="token_to_seq num_tokens batch_size",
)
def gather(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    seq_starts: Tensor | None,
    kv_cache_dtype: str = "auto",
    scale: Tensor | None = None,
) -> None:
    kind = _format(kv_cache_dtype)
    for index, (first, end) in enumerate(itertools.pairwise(cu_seq_lens.tolist())):
        if end > first:
            start = 0 if seq_starts is None else int(seq_starts[index])
            rows = rows_of(src_cache, block_table[index], start, start + end - first)
            dst[first : first + len(rows)] = rows.view(kind).float() * scale if kind else rows.view(dst.dtype)
