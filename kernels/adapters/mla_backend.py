"""The decode path of the TRITON_MLA backend: its metadata builder and its forward pass.

Its prefill is FlashAttention's and its cache write is CUDA C++, so the write is run on a GPU only.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from vllm_harness.kernels.adapters.backend_parts import (
    LAYER,
    StandIn,
    cache_dtype_name,
    common_metadata,
    engine_config,
    scales,
)
from vllm_harness.kernels.adapters.cache_write import erase_new_tokens
from vllm_harness.kernels.adapters.decode import uniformly_padded
from vllm_harness.kernels.adapters.target import Lacks, call, find, need
from vllm_harness.kernels.batch import Batch


def _start(batch: Batch, backend: Any) -> tuple[StandIn, Any]:
    """A layer, with the backend's implementation, and a metadata builder."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.kv_cache_interface import MLAAttentionSpec

    case = batch.case
    rope = case.head_size - case.output_size
    sizes = {"q_lora_rank": None, "kv_lora_rank": case.output_size, "qk_rope_head_dim": rope}
    sizes |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
    non_causal = {"non_causal_multi_token_decode": not case.causal}
    layer = StandIn(**scales(batch), **sizes, **non_causal, prefill_backend=StandIn(clone=lambda: None))
    config = engine_config(batch, **sizes)
    config.compilation_config.static_forward_context[LAYER] = layer
    # Some releases mark a non-causal layer in its cache's spec.
    marks = (
        non_causal
        if non_causal.keys() <= {field.name for field in dataclasses.fields(MLAAttentionSpec)}
        else {}
    )
    spec = MLAAttentionSpec(
        block_size=case.block_size, num_kv_heads=1, head_size=case.head_size, dtype=batch.dtype, **marks
    )
    with set_current_vllm_config(config):
        layer.impl = backend.get_impl_cls()(
            num_heads=case.heads,
            head_size=case.head_size,
            scale=batch.scale,
            num_kv_heads=1,
            alibi_slopes=None,
            sliding_window=case.window or None,
            kv_cache_dtype=cache_dtype_name(batch),
            logits_soft_cap=None,
            attn_type="decoder",
            kv_sharing_target_layer_name=None,
            qk_head_dim=128 + rope,
            kv_b_proj=None,
            **sizes,
        )
        return layer, backend.get_builder_cls()(spec, [LAYER], config, torch.device(batch.device))


def triton_mla(batch: Batch) -> Tensor:
    case = batch.case
    backend = find("TritonMLABackend", "vllm.v1.attention.backends.mla.triton_mla")
    if case.window:
        need(find("decode_attention_fwd", backend.__module__), "sliding_window")
    if not case.causal and not getattr(
        backend.get_builder_cls(), "supports_non_causal_multi_token_decode", False
    ):
        raise Lacks("the target's TRITON_MLA has no non-causal decode")
    layer, builder = _start(batch, backend)
    query = uniformly_padded(batch)
    # The backend splits the keys by the longest sequence, which callers may overstate.
    longest = max(batch.max_seq_len, 512 * case.splits)
    if batch.max_query_len > builder.reorder_batch_threshold and case.causal:
        raise Lacks("the target's TRITON_MLA decodes one token a request")
    metadata = builder.build(0, common_metadata(batch, num_actual_tokens=len(query), max_seq_len=longest))
    cache = batch.cache.keys.squeeze(2)
    if batch.device != "cpu":
        erase_new_tokens(batch)
        latent, rope = batch.key.split([case.output_size, case.head_size - case.output_size], dim=2)
        stored = cache if case.cache == "same" else cache.view(torch.uint8)
        layer.impl.do_kv_cache_update(
            latent[:, 0], rope, stored, batch.slot_mapping, cache_dtype_name(batch), batch.k_scale
        )
    output, lse = call(layer.impl.forward_mqa, query, cache, metadata, layer)
    batch.output[: batch.tokens] = output[: batch.tokens]
    return lse
