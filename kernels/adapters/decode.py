"""The two-stage decode kernels: one query a request, or for MLA's verification a few."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vllm_harness.kernels.adapters.target import call, find
from vllm_harness.kernels.batch import Batch


def _common_arguments(batch: Batch, query: Tensor, output: Tensor) -> dict[str, Any]:
    case = batch.case
    return {
        "q": query,
        "k_buffer": batch.cache.keys,
        "v_buffer": batch.cache.values,
        "o": output,
        "lse": batch.scratch(len(query), case.heads),
        "req_to_token": batch.block_table,
        "attn_logits": batch.scratch(len(query), case.heads, case.splits, case.output_size + 1),
        "num_kv_splits": case.splits,
        "sm_scale": batch.scale,
        "page_size": case.block_size,
        "k_scale": batch.k_scale,
    }


def decode(batch: Batch) -> Tensor:
    case = batch.case
    arguments = _common_arguments(batch, batch.query, batch.output)
    if case.window:
        arguments["sliding_window"] = case.window
    call(
        find("decode_attention_fwd", "vllm.v1.attention.ops.triton_decode_attention"),
        b_seq_len=batch.seq_lens,
        logit_cap=case.softcap,
        v_scale=batch.v_scale,
        is_mla=case.layout == "latent",
        **arguments,
    )
    return arguments["lse"]


def uniformly_padded(batch: Batch) -> Tensor:
    """The queries, where a request of padding has as many rows as any other."""
    if batch.case.padding:
        return torch.cat([batch.query, *[batch.query[batch.tokens :]] * (batch.max_query_len - 1)])
    return batch.query


def mla_verify(batch: Batch) -> Tensor:
    query = uniformly_padded(batch)
    output = (
        batch.scratch(len(query), *batch.output.shape[1:]).to(batch.dtype)
        if batch.case.padding
        else batch.output
    )
    arguments = _common_arguments(batch, query, output)
    verify = find("decode_attention_fwd_verify", "vllm.v1.attention.ops.triton_decode_attention")
    call(verify, seq_lens=batch.seq_lens, real_seq_lens=None, qlen=batch.max_query_len, **arguments)
    batch.output[: batch.tokens] = output[: batch.tokens]
    return arguments["lse"]
