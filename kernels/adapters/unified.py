"""Unified attention: prefill and decode in one kernel, in 2D or, with splits, in 3D."""

from __future__ import annotations

from vllm_harness.kernels.adapters.target import call, find
from vllm_harness.kernels.batch import Batch


def _common_arguments(batch: Batch) -> dict[str, object]:
    case = batch.case
    arguments = {
        "q": batch.query,
        "k": batch.cache.keys,
        "v": batch.cache.values,
        "out": batch.output,
        "cu_seqlens_q": batch.query_start,
        "max_seqlen_q": batch.max_query_len,
        "seqused_k": batch.seq_lens,
        "softmax_scale": batch.scale,
        "causal": batch.causal_flags if "per_request_causal" in case.own_features else case.causal,
        "window_size": (case.window - 1, 0) if case.window else (-1, -1),
        "block_table": batch.block_table,
        "softcap": case.softcap,
    }
    if case.alibi != "none":
        arguments |= {"alibi_slopes": batch.alibi_slopes, "use_alibi_sqrt": case.alibi == "sqrt"}
    if case.sinks:
        arguments["sinks"] = batch.sinks
    if case.splits > 1:
        segments = (len(batch.query), case.heads, case.splits)
        arguments |= {
            "seq_threshold_3D": 128,
            "num_par_softmax_segments": case.splits,
            "softmax_segm_output": batch.scratch(*segments, 1 << (case.output_size - 1).bit_length()),
            "softmax_segm_max": batch.scratch(*segments),
            "softmax_segm_expsum": batch.scratch(*segments),
        }
    return arguments


def unified(batch: Batch) -> None:
    case = batch.case
    arguments = _common_arguments(batch)
    arguments |= {"q_descale": None, "k_descale": batch.k_scale, "v_descale": batch.v_scale}
    if case.cache != "same":
        modes = find("KVQuantMode", "vllm.v1.kv_cache_interface")
        arguments["kv_quant_mode"] = modes.FP8_PER_TENSOR
    if case.cache.endswith("per_token"):
        arguments |= {
            "kv_quant_mode": modes.INT8_PER_TOKEN_HEAD
            if case.cache == "int8_per_token"
            else modes.FP8_PER_TOKEN_HEAD,
            "k_scale_cache": batch.cache.key_scales,
            "v_scale_cache": batch.cache.value_scales,
        }
    if case.fp8_query:
        arguments["q_descale"] = batch.q_scale
    if case.fp8_output:
        arguments["output_scale"] = batch.output_scale
    if case.chunks:
        arguments["chunk_lookback"] = case.chunks - 1
    if "pinned_prefix" in case.own_features:
        arguments |= {"window_size": (-1, -1), "rswa_window": case.window, "rswa_prefix_lens": batch.pinned}
    if "spans" in case.own_features:
        arguments["mm_prefix_range"] = batch.spans
    if case.clamp_spans:
        arguments["mm_prefix_clamp_sliding_window"] = True
    attention = find("unified_attention", "vllm.v1.attention.ops.triton_unified_attention")
    call(attention, max_seqlen_k=batch.max_seq_len, **arguments)


def unified_diffkv(batch: Batch) -> None:
    attention = find("unified_attention_diffkv", "vllm.v1.attention.ops.triton_unified_attention_diffkv")
    call(attention, **_common_arguments(batch))
