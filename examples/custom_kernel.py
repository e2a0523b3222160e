"""A decode kernel of your own, under test.

pytest examples/custom_kernel.py
vllm-harness fuzz kernels --kernel examples/custom_kernel.py:decode
"""

import triton
import triton.language as tl

from vllm_harness.kernels.api import attention_kernel, check_kernel


@triton.jit
def _decode(out, q, k, v, table, lengths, table_stride, scale, GROUP: tl.constexpr, SHAPE: tl.constexpr):
    """One program for each request and head, over dense tensors, a page at a time."""
    BLOCK: tl.constexpr = SHAPE[0]
    KV_HEADS: tl.constexpr = SHAPE[1]
    SIZE: tl.constexpr = SHAPE[2]
    request, head = tl.program_id(0), tl.program_id(1)
    slots, dims = tl.arange(0, BLOCK), tl.arange(0, SIZE)
    row = (request * KV_HEADS * GROUP + head) * SIZE + dims
    query, length = tl.load(q + row).to(tl.float32), tl.load(lengths + request)
    best, total, mixed = float("-inf"), 0.0, tl.zeros([SIZE], tl.float32)
    for start in range(0, length, BLOCK):
        page = tl.load(table + request * table_stride + start // BLOCK).to(tl.int64)
        cells = ((page * BLOCK + slots[:, None]) * KV_HEADS + head // GROUP) * SIZE + dims
        used = start + slots < length
        scores = tl.sum(tl.load(k + cells, used[:, None], 0.0) * query, 1) * scale
        scores = tl.where(used, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores))
        weights, decay = tl.exp(scores - new_best), tl.exp(best - new_best)
        mixed = mixed * decay + tl.sum(weights[:, None] * tl.load(v + cells, used[:, None], 0.0), 0)
        best, total = new_best, total * decay + tl.sum(weights)
    tl.store(out + row, mixed / total)


@attention_kernel(
    supports=["half_precision", "bfloat16", "grouped", "odd_group", "shuffled_pages", "high_pages"]
)
def decode(batch):
    keys, table = batch.cache.keys, batch.block_table
    tensors = (batch.output, batch.query, keys, batch.cache.values, table, batch.seq_lens)
    _decode[batch.query.shape[:2]](
        *tensors, table.stride(0), batch.scale, batch.case.group, tuple(keys.shape[1:])
    )


def test_decode():
    # Imported here, since a target's environment has no Hypothesis and `--kernel` loads this file there.
    from hypothesis import given, settings

    from vllm_harness.strategies import kernel_cases

    @settings(deadline=None, max_examples=25)
    @given(kernel_cases(decode))
    def check(case):
        check_kernel(decode, case)

    check()
