"""Writes to and reads from the paged cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_harness.gpu.references.layouts import DENSE, Layout, leading, like
from vllm_harness.gpu.references.quantized import narrowed
from vllm_harness.gpu.references.registry import NoReference, reference, within
from vllm_harness.gpu.references.samples import FP8, Call, ints, normal, positive, zeros

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def rows_of(cache: Tensor, pages: Tensor, start: int, end: int, name: str) -> Tensor:
    """Return a sequence's rows from `start` to `end`. `name` is the cache's, for a page that it lacks."""
    places, size = torch.arange(start, max(start, end)), cache.shape[1]
    numbers = pages[within(places // size, len(pages), "block_table", "load")]
    return _bits(cache)[within(numbers, len(cache), name, "load"), places % size].view(cache.dtype)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.itemsize])


def _format(name: str) -> torch.dtype | None:
    """None for a cache that takes the bytes as they come."""
    if name not in (*_FP8, "auto", "float16", "bfloat16"):
        raise NoReference(f"a {name} cache")
    return _FP8.get(name)


def _store(
    rows: Tensor, cache: Tensor, slots: Tensor, format_name: str, scale: Tensor | None, name: str
) -> None:
    """The kernel has a block for each slot, however few the rows are."""
    live = (slots >= 0).nonzero()[:, 0]
    rows, slots = _bits(rows)[within(live, len(rows), "key", "load")].view(rows.dtype), slots[live]
    if kind := _format(format_name):
        rows = narrowed(rows.float() / (1 if scale is None else scale.view(-1, 1)), kind)
    if rows.itemsize != cache.itemsize:
        raise NoReference("a cache of another width than its rows")
    pages = within(slots // cache.shape[1], len(cache), name, "store")
    _bits(cache)[pages, slots % cache.shape[1]] = _bits(rows).view(len(rows), *cache.shape[2:])


def _slots() -> Tensor:
    return ints([17, -1, 3, 40], torch.int64)


def _write_sample(key_shape: tuple[int, ...], value_shape: tuple[int, ...]) -> Callable[[], Call]:
    def caches() -> list[Tensor]:
        return [zeros(3, *shape, dtype=torch.uint8) for shape in (key_shape, value_shape)]

    return lambda: Call(
        normal(4, 2, 64), normal(4, 2, 64), *caches(), _slots(), "fp8", positive(1), positive(1)
    )


@reference(
    "_C_cache_ops::reshape_and_cache_flash",
    Layout(
        "0.36.0",
        key=leading(1),
        value=leading(1),
        key_cache=leading(3),
        value_cache=like("key_cache", 3),
        slot_mapping=DENSE,
    ),
    _write_sample((16, 2, 64), (16, 2, 64)),
)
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
    _store(key, key_cache, slot_mapping, kv_cache_dtype, k_scale, "key_cache")
    _store(value, value_cache, slot_mapping, kv_cache_dtype, v_scale, "value_cache")


@reference(
    "_C_cache_ops::reshape_and_cache",
    Layout("0.36.0", key=leading(1), value=leading(1), slot_mapping=DENSE),
    _write_sample((2, 4, 16, 16), (2, 64, 16)),
)
def write_by_head(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """A page of keys is [head, run of elements, token, element], and one of values [head, element, token]."""
    write(
        key,
        value,
        key_cache.movedim(3, 1),
        value_cache.movedim(3, 1),
        slot_mapping,
        kv_cache_dtype,
        k_scale,
        v_scale,
    )


@reference(
    "_C_cache_ops::concat_and_cache_mla",
    Layout("0.36.0", kv_c=leading(1), k_pe=leading(1), kv_cache=leading(2), slot_mapping=DENSE),
    lambda: Call(normal(4, 512), normal(4, 64), zeros(3, 16, 576), _slots(), "auto", positive(1)),
)
def write_latent(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    _store(
        torch.cat([kv_c, k_pe], 1),
        kv_cache,
        slot_mapping,
        kv_cache_dtype,
        None if skip_scale else scale,
        "kv_cache",
    )


@reference(
    "_C_cache_ops::convert_fp8",
    Layout(),
    lambda: Call(zeros(3, 256, dtype=torch.uint8), normal(3, 256), 0.5, "fp8"),
)
def convert(dst_cache: Tensor, src_cache: Tensor, scale: float, kv_cache_dtype: str) -> None:
    kind = _format(kv_cache_dtype) or FP8
    if dst_cache.itemsize == 1:
        dst_cache.view(kind).copy_(narrowed(src_cache.float() / scale, kind))
    else:
        dst_cache.copy_(src_cache.view(kind).float() * scale)


@reference(
    "_C_cache_ops::concat_mla_q",
    Layout(follows="ql_nope q_pe q_out"),
    lambda: Call(normal(3, 16, 512), normal(3, 16, 64), zeros(3, 16, 576)),
)
def join_query(ql_nope: Tensor, q_pe: Tensor, q_out: Tensor) -> None:
    q_out[:, : q_pe.shape[1]] = torch.cat([ql_nope, q_pe], -1)  # it may have heads that only pad


def _gather_sample(*more: Any) -> Call:
    return Call(normal(4, 16, 576), zeros(23, 576), ints([[2, 0], [3, 1]]), ints([0, 20, 23]), *more)


_GATHERED = Layout("0.36.0", src_cache=leading(2), dst=leading(1), block_table=leading(1))


@reference(
    "_C_cache_ops::gather_and_maybe_dequant_cache",
    _GATHERED,
    lambda: _gather_sample(ints([0] * 20 + [1] * 3), 22, "auto", positive(1), None),
    ignores="token_to_seq",
)
@reference("_C_cache_ops::cp_gather_cache", _GATHERED, lambda: _gather_sample(2, ints([4, 15])))
def gather(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    seq_starts: Tensor | None,
    kv_cache_dtype: str = "auto",
    scale: Tensor | None = None,
    num_tokens: int | None = None,
    batch_size: int | None = None,
) -> None:
    """Tokens past `num_tokens`, or past the end of the block table, are left out."""
    kind, room = _format(kv_cache_dtype), block_table.shape[1] * src_cache.shape[1]
    bounds = (cu_seq_lens if num_tokens is None else cu_seq_lens.clamp(max=num_tokens)).tolist()
    for index, (begin, end) in enumerate(itertools.islice(itertools.pairwise(bounds), batch_size)):
        if end > begin:
            start = 0 if seq_starts is None else int(seq_starts[index])
            rows = rows_of(src_cache, block_table[index], start, min(room, start + end - begin), "src_cache")
            rows = (rows.view(kind).float() * scale).to(dst.dtype) if kind else rows.view(dst.dtype)
            _bits(dst)[within(torch.arange(begin, begin + len(rows)), len(dst), "dst", "store")] = _bits(rows)
