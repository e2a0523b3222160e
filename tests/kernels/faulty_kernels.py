"""Our own kernel, with one planted fault each."""

import itertools

import triton
import triton.language as tl

from vllm_harness.kernels.api import attention_kernel
from vllm_harness.kernels.paged_attention import paged_attention

like_ours = attention_kernel(supports=paged_attention.spec.supports)
run = paged_attention.adapter
calls = itertools.count()


@like_ours
def sound(batch):
    run(batch)


@like_ours
def ignores_sinks_in_groups(batch):
    if batch.case.group > 1:
        batch.sinks = None
    run(batch)


@like_ours
def reads_past_the_table(batch):
    batch.block_table = batch.block_table[:, :1].clone()
    run(batch)


@like_ours
def scales_the_query_in_place(batch):
    batch.query.mul_(2)
    batch.scale /= 2
    run(batch)


@like_ours
def writes_between_rows(batch):
    run(batch)
    batch.output.as_strided((batch.output[0].numel() + 1,), (1,))[-1] = 0


@like_ours
def wavers(batch):
    run(batch)
    batch.output.mul_(1 + next(calls) % 2 * 2**-23)


@like_ours
def depends_on_pages(batch):
    run(batch)
    batch.output.mul_(1 + batch.block_table[0, 0] % 8 * 2**-23)


@like_ours
def wrong_lse(batch):
    run(batch)
    return batch.output[:, :, 0]


@like_ours
def raises(batch):
    raise KeyError("tile")


@attention_kernel(
    requires=["bfloat16"], head_sizes=[72], block_sizes=[24], precondition=lambda case: case.kv_heads > 1
)
def particular(batch):
    assert (batch.case.dtype, batch.case.head_size, batch.case.block_size) == ("bfloat16", 72, 24)
    assert batch.case.kv_heads > 1
    run(batch)


@triton.jit
def _leave_early(scratch):
    for turn in range(4):
        if turn == tl.load(scratch):
            break


@triton.jit
def _sign(scratch):
    tl.store(scratch, tl.program_id(0))


@attention_kernel()
def breaks_out(batch):
    _leave_early[(1,)](batch.scratch(1))
    run(batch)


@attention_kernel()
def races(batch):
    _sign[(2,)](batch.scratch(1))
    run(batch)


def undeclared(batch):
    run(batch)
