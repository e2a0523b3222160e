"""The TRITON_ATTN backend as a whole: its cache write, its metadata builder and its forward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vllm_harness.kernels.adapters.backend_parts import (
    LAYER,
    cache_dtype_name,
    common_metadata,
    engine_config,
    scales,
)
from vllm_harness.kernels.adapters.target import call, find, need
from vllm_harness.kernels.batch import Batch
from vllm_harness.kernels.memory import paged_buffer, poison
from vllm_harness.kernels.paging import page_count, token_slots
from vllm_harness.kernels.problem import CACHE_DTYPES


def _empty_cache(batch: Batch, backend: Any) -> tuple[Tensor, list[Tensor]]:
    case = batch.case
    if hasattr(backend, "get_kv_cache_shape"):
        page = backend.get_kv_cache_shape(
            1, case.block_size, case.kv_heads, case.head_size, cache_dtype_name(batch)
        )[1:]
    else:  # a key and a value side by side, each followed by its float32 scale if it has one
        page = (case.kv_heads, case.block_size, 2 * (case.head_size + 4 * case.cache.endswith("per_token")))
    # Heads and tokens are the two dimensions before the last, in either order.
    swap = (len(page) == 3) != (case.layout == "heads")
    stored = (*page[:-3], page[-2], page[-3], page[-1]) if swap else tuple(page)
    dtype = batch.dtype if case.cache == "same" else CACHE_DTYPES[case.cache]
    cache, used = paged_buffer(case, page_count(case), stored, dtype, batch.device)
    cache = cache.view(torch.uint8) if dtype == torch.float8_e4m3fn else cache
    return cache.transpose(-3, -2) if swap else cache, used


def _start(batch: Batch, backend: Any, attention_type: str) -> tuple[Any, object]:
    """Return vLLM's attention layer on this backend, and the metadata for the batch."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.kv_cache_interface import AttentionSpec

    case = batch.case
    window, extras = case.window or None, {}
    config = engine_config(batch, rswa_window=case.window if "pinned_prefix" in case.own_features else None)
    if "pinned_prefix" in case.own_features:
        window, extras = None, {"rswa_prefix_lens": batch.pinned}
    if "spans" in case.own_features:
        extras = {
            "mm_req_doc_ranges": {row: list(request.spans) for row, request in enumerate(case.requests)}
        }
    if case.clamp_spans:
        need(find("unified_attention", backend.__module__), "mm_prefix_clamp_sliding_window")
    with set_current_vllm_config(config):
        layer = Attention(
            num_heads=case.heads,
            head_size=case.head_size,
            scale=batch.scale,
            num_kv_heads=case.kv_heads,
            cache_config=config.cache_config,
            per_layer_sliding_window=window,
            logits_soft_cap=case.softcap or None,
            prefix=LAYER,
            attn_type=attention_type,
            attn_backend=backend,
            sinks=batch.sinks,
            use_alibi_sqrt=case.alibi == "sqrt",
            chunk_lookback=case.chunks - 1,
        )
        layer.mm_prefix_clamp_sliding_window = case.clamp_spans
        for name, scale in scales(batch).items():
            setattr(layer, name, scale)
        layer.impl.alibi_slopes = batch.alibi_slopes  # vLLM builds a model with the GPU as the default device
        sizes = {"block_size": case.block_size, "num_kv_heads": case.kv_heads, "head_size": case.head_size}
        spec = AttentionSpec(**sizes, dtype=batch.dtype)
        builder = backend.get_builder_cls()(spec, [LAYER], config, torch.device(batch.device))
    for name, workspace in vars(builder).items():
        if name.startswith("softmax_segm"):
            poison(workspace)
    return layer, builder.build(0, common_metadata(batch, **extras))


def triton_attn(batch: Batch) -> None:
    case = batch.case
    backend = find("TritonAttentionBackend", "vllm.v1.attention.backends.triton_attn")
    layer, metadata = _start(batch, backend, "decoder")
    cache, used = _empty_cache(batch, backend)
    # Earlier steps wrote the context, and this one writes the new tokens.
    for request, sequence, slots in zip(case.requests, batch.sequences, token_slots(case), strict=True):
        if request.context:
            parts = sequence.keys, sequence.values, torch.tensor(slots, device=batch.device)
            keys, values, context = (part[: request.context] for part in parts)
            layer.impl.do_kv_cache_update(layer, keys, values, cache, context)
    layer.impl.do_kv_cache_update(layer, batch.key, batch.value, cache, batch.slot_mapping)
    for part in used:
        batch.watch("cache", part)
    arguments = (layer, batch.query, batch.key, batch.value, cache, metadata)
    call(layer.impl.forward, *arguments, output=batch.output, output_scale=batch.output_scale)


def triton_attn_encoder(batch: Batch) -> None:
    backend = find("TritonAttentionBackend", "vllm.v1.attention.backends.triton_attn")
    if batch.case.sinks:
        need(find("context_attention_fwd", backend.__module__), "sinks")
    layer, metadata = _start(batch, backend, "encoder_only")
    call(
        layer.impl.forward,
        layer,
        batch.query,
        batch.key,
        batch.value,
        torch.empty(0),
        metadata,
        output=batch.output,
    )
