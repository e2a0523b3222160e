"""Prefill with no cache, prefill after a cached prefix, and that together with paged decode."""

from __future__ import annotations

import importlib
import os
import sys
from unittest import mock

import torch
from torch import Tensor

from vllm_harness.kernels.adapters.backend_parts import StandIn
from vllm_harness.kernels.adapters.target import call, find, need
from vllm_harness.kernels.batch import Batch


def prefill(batch: Batch) -> None:
    case = batch.case
    arguments = {"sinks": batch.sinks} if case.sinks else {}
    call(
        find("context_attention_fwd", "vllm.v1.attention.ops.triton_prefill_attention"),
        q=batch.query,
        k=batch.key,
        v=batch.value,
        o=batch.output,
        b_start_loc=batch.query_start,
        b_seq_len=batch.seq_lens,
        max_input_len=batch.max_query_len,
        is_causal=case.causal,
        softmax_scale=batch.scale,
        sliding_window_q=case.window - 1,
        sliding_window_k=0 if case.causal else case.window - 1,
        **arguments,
    )


def packed_cache(batch: Batch) -> tuple[Tensor, Tensor]:
    """Keys as [pages, heads, size / x, block, x] and values as [pages, heads, size, block]; fp8 as bytes."""
    keys, values = batch.cache.keys.permute(0, 2, 3, 1, 4), batch.cache.values.permute(0, 2, 3, 1)
    return (
        (keys, values) if batch.case.cache == "same" else (keys.view(torch.uint8), values.view(torch.uint8))
    )


def _new_keys_and_values(batch: Batch) -> tuple[Tensor | None, Tensor | None]:
    if batch.case.mode == "keys_from_cache":  # as in a layer that shares another's cache
        need(find("_fwd_kernel", "vllm.v1.attention.ops.prefix_prefill").fn, "KV_FROM_CACHE")
        return None, None
    return batch.key, batch.value


def _common_arguments(batch: Batch) -> dict[str, object]:
    return {
        "kv_cache_dtype": "auto" if batch.case.cache == "same" else batch.case.cache,
        "max_seq_len": batch.max_seq_len,
        "k_scale": batch.k_scale,
        "v_scale": batch.v_scale,
        "alibi_slopes": batch.alibi_slopes,
        "sliding_window": batch.case.window,
        "sm_scale": batch.scale,
        "sinks": batch.sinks,
        "causal": batch.case.causal,
    }


def prefix_prefill(batch: Batch) -> None:
    key, value = _new_keys_and_values(batch)
    key_cache, value_cache = packed_cache(batch)
    call(
        find("context_attention_fwd", "vllm.v1.attention.ops.prefix_prefill"),
        q=batch.query,
        k=key,
        v=value,
        o=batch.output,
        k_cache=key_cache,
        v_cache=value_cache,
        b_loc=batch.block_table,
        b_start_loc=batch.query_start,
        b_seq_len=batch.seq_lens,
        max_input_len=batch.max_query_len,
        fp8_out_scale=batch.output_scale,
        **_common_arguments(batch),
    )


def _import_rocm_platform() -> None:
    """Chunked prefill asks vLLM's ROCm platform, which reads the GPU's name as it is imported.

    It is told of an AMD GPU that lacks ROCm's own paged attention, so that the Triton kernel runs.
    """
    if not torch.version.hip and "vllm.platforms.rocm" not in sys.modules:
        amd = mock.patch.object(torch.cuda, "get_device_properties", lambda _: StandIn(gcnArchName="gfx1030"))
        with amd, mock.patch.dict(os.environ):
            importlib.import_module("vllm.platforms.rocm")


def chunked_prefill(batch: Batch) -> None:
    attention = find("chunked_prefill_paged_decode", "vllm.v1.attention.ops.chunked_prefill_paged_decode")
    key, value = _new_keys_and_values(batch)
    key_cache, value_cache = packed_cache(batch)
    _import_rocm_platform()
    call(
        attention,
        query=batch.query,
        key=key,
        value=value,
        output=batch.output,
        key_cache=key_cache,
        value_cache=value_cache,
        block_table=batch.block_table,
        query_start_loc=batch.query_start,
        seq_lens=batch.seq_lens,
        max_query_len=batch.max_query_len,
        output_scale=batch.output_scale,
        **_common_arguments(batch),
    )
