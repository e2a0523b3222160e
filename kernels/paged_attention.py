"""A compact paged-attention kernel of our own: the example of the public API, and a control with no vLLM."""

# Triton reads a kernel's annotations as types of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from vllm_harness.kernels.api import Batch, attention_kernel


@triton.jit(do_not_specialize=["table_stride", "window", "group"])
def _paged_attention(
    output,
    query,
    keys,
    values,
    block_table,
    query_start,
    seq_lens,
    slopes,
    sinks,
    key_scale,
    value_scale,
    output_strides,
    query_strides,
    key_strides,
    value_strides,
    table_stride,
    scale,
    softcap,
    window,
    group,
    head_size,
    block_size,
    CAUSAL: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program takes ROWS pairs of a query and a head, of one request and one KV head."""
    request, kv_head = tl.program_id(1), tl.program_id(2)
    start = tl.load(query_start + request)
    queries = tl.load(query_start + request + 1) - start
    length = tl.load(seq_lens + request)
    first_row = tl.program_id(0) * ROWS
    if first_row >= queries * group:
        return

    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    real = rows < queries * group
    token, head = start + rows // group, kv_head * group + rows % group
    position = (length - queries + rows // group)[:, None]
    cells = real[:, None] & (dims < head_size)
    q = tl.load(query + (token * query_strides[0] + head * query_strides[1])[:, None] + dims, cells, 0.0)

    # The keys that some row sees. Others may be in freed pages, and are never loaded.
    low = tl.maximum(length - queries + first_row // group - window + 1, 0)
    high = tl.minimum(tl.max(position) + (1 if CAUSAL else window), length)

    best = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        best = tl.load(sinks + head, real, 0.0).to(tl.float32)
        total += 1.0
    mixed = tl.zeros([ROWS, DIMS], tl.float32)
    for tile_start in range(low, high, TILE):
        key = tile_start + tl.arange(0, TILE)
        page = tl.load(block_table + request * table_stride + key // block_size, key < high, 0).to(tl.int64)
        k = _load_tile(keys, key_strides, page, key % block_size, kv_head, key < high, dims, head_size)
        v = _load_tile(values, value_strides, page, key % block_size, kv_head, key < high, dims, head_size)

        scores = tl.dot(q, tl.trans(k.to(q.dtype))) * (scale * tl.load(key_scale))
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        distance = position - key[None, :]
        if slopes is not None:
            scores -= tl.load(slopes + head, real, 0.0)[:, None] * distance
        seen = (key[None, :] < high) & (distance < window) & (distance > (-1 if CAUSAL else -window))
        scores = tl.where(seen, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        shift = tl.where(new_best == float("-inf"), 0.0, new_best)  # a row may have seen no key yet
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(best - shift)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(q.dtype), v.to(q.dtype))
        best = new_best

    result = mixed * tl.load(value_scale) / total[:, None]
    tl.store(output + (token * output_strides[0] + head * output_strides[1])[:, None] + dims, result, cells)


@triton.jit
def _load_tile(cache, strides, page, slot, kv_head, wanted, dims, head_size):
    rows = page * strides[0] + slot * strides[1] + kv_head * strides[2]
    return tl.load(cache + rows[:, None] + dims, wanted[:, None] & (dims < head_size), 0.0)


_FEATURES = """
    several_queries empty_request padding grouped odd_group large_group odd_head_size odd_block_size
    half_precision bfloat16 fp8_cache e5m2 non_causal window unit_window softcap alibi sinks
    token_strides head_strides head_major_cache fused_cache
    shuffled_pages shared_pages padded_pages freed_pages high_pages
"""


@attention_kernel(supports=_FEATURES.split())
def paged_attention(batch: Batch) -> None:
    case, cache, rows = batch.case, batch.cache, 32
    grid = (triton.cdiv(batch.max_query_len * case.group, rows), len(batch.seq_lens), case.kv_heads)
    _paged_attention[grid](
        *(batch.output, batch.query, cache.keys, cache.values),
        *(batch.block_table, batch.query_start, batch.seq_lens),
        *(batch.alibi_slopes, batch.sinks, batch.k_scale, batch.v_scale),
        *(batch.output.stride(), batch.query.stride(), cache.keys.stride(), cache.values.stride()),
        table_stride=batch.block_table.stride(0),
        scale=batch.scale,
        softcap=case.softcap,
        window=case.window or batch.max_seq_len,
        group=case.group,
        head_size=case.head_size,
        block_size=case.block_size,
        CAUSAL=case.causal,
        DIMS=triton.next_power_of_2(case.head_size),
        ROWS=rows,
        TILE=32,
    )
