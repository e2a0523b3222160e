"""FlashAttention and FlashInfer, which are compiled and so need a GPU."""

from __future__ import annotations

import itertools
import math

import torch

from vllm_harness.kernels.adapters.target import Lacks, call, find
from vllm_harness.kernels.batch import Batch


def flash_attention(batch: Batch) -> None:
    case = batch.case
    version = find("get_flash_attn_version", "vllm.v1.attention.backends.fa_utils")()
    if version is None:
        raise Lacks("the target has no FlashAttention for this GPU")
    call(
        find("flash_attn_varlen_func", "vllm.vllm_flash_attn"),
        q=batch.query,
        k=batch.cache.keys,
        v=batch.cache.values,
        out=batch.output,
        cu_seqlens_q=batch.query_start,
        max_seqlen_q=batch.max_query_len,
        seqused_k=batch.seq_lens,
        max_seqlen_k=batch.max_seq_len,
        softmax_scale=batch.scale,
        causal=case.causal,
        window_size=[case.window - 1, 0 if case.causal else case.window - 1] if case.window else None,
        block_table=batch.block_table,
        softcap=case.softcap,
        fa_version=version,
    )


def flashinfer(batch: Batch) -> None:
    case = batch.case
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=batch.device)
    layout = "HND" if case.layout == "heads" else "NHD"
    wrapper = find("BatchPrefillWithPagedKVCacheWrapper", "flashinfer")(workspace, layout)
    counts = [math.ceil(request.length / case.block_size) for request in case.requests]
    call(
        wrapper.plan,
        qo_indptr=batch.query_start,
        paged_kv_indptr=batch.query_start.new_tensor([0, *itertools.accumulate(counts)]),
        paged_kv_indices=torch.cat(
            [row[:count] for row, count in zip(batch.block_table, counts, strict=True)]
        ),
        paged_kv_last_page_len=(batch.seq_lens - 1) % case.block_size + 1,
        num_qo_heads=case.heads,
        num_kv_heads=case.kv_heads,
        head_dim_qk=case.head_size,
        page_size=case.block_size,
        causal=True,
        sm_scale=batch.scale,
        window_left=case.window - 1,
        logits_soft_cap=case.softcap,
        q_data_type=batch.dtype,
    )
    cache = tuple(
        half.transpose(1, 2) if layout == "HND" else half for half in (batch.cache.keys, batch.cache.values)
    )
    batch.output.copy_(call(wrapper.run, batch.query, cache))
