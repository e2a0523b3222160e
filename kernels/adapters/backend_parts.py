"""What the model runner would give an attention backend."""

from __future__ import annotations

import copy
import dataclasses
import functools
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from vllm_harness.kernels.adapters.target import Lacks
from vllm_harness.kernels.batch import Batch

LAYER = "model.layers.0.self_attn.attn"


class StandIn(SimpleNamespace):
    """A layer or a model's config, with only what backends are known to read."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the stand-in for a model has no {name}")


@functools.cache
def _default_config() -> Any:
    from vllm.config import VllmConfig

    return VllmConfig()


def engine_config(batch: Batch, layer: StandIn, **model: object) -> object:
    """vLLM's own default config, around a one-layer model of the case's sizes."""
    case = batch.case
    config = copy.copy(_default_config())
    config.model_config = StandIn(
        dtype=batch.dtype,
        max_model_len=batch.max_seq_len,
        get_num_attention_heads=lambda _parallel: case.heads,
        get_num_kv_heads=lambda _parallel: case.kv_heads,
        get_head_size=lambda: case.head_size,
        **model,
    )
    for part, changes in {
        "scheduler_config": {"max_num_seqs": len(batch.seq_lens)},
        "cache_config": {"block_size": case.block_size, "cache_dtype": cache_dtype_name(batch)},
        "compilation_config": {"static_forward_context": {LAYER: layer}, "cudagraph_mode": None},
    }.items():
        setattr(config, part, copy.copy(getattr(config, part)))
        vars(getattr(config, part)).update(changes)
    if 1 < batch.max_query_len <= 8:  # short queries are those of speculative decoding
        config.speculative_config = StandIn(
            num_speculative_tokens=batch.max_query_len - 1,
            method="eagle",
            parallel_drafting=False,
            speculator_config=StandIn(parallel_drafting=False),
            max_num_new_slots_for_drafting=0,
        )
    return config


def cache_dtype_name(batch: Batch) -> str:
    names = {"same": "auto", "fp8_e4m3": "fp8"}
    return names.get(batch.case.cache, f"{batch.case.cache}_head")


def scales(batch: Batch) -> dict[str, Tensor]:
    return {"_q_scale": batch.q_scale, "_k_scale": batch.k_scale, "_v_scale": batch.v_scale}


def common_metadata(batch: Batch, **needed: object) -> object:
    """`needed` are fields that the case cannot do without."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    known = {field.name for field in dataclasses.fields(CommonAttentionMetadata)}
    for name in sorted(needed.keys() - known):
        raise Lacks(f"the target's attention metadata has no {name}")
    fields = {
        "query_start_loc": batch.query_start,
        "query_start_loc_cpu": batch.query_start.cpu(),
        "seq_lens": batch.seq_lens,
        "seq_lens_cpu_upper_bound": batch.seq_lens.cpu(),
        "is_prefilling": torch.zeros(len(batch.seq_lens), dtype=torch.bool),
        "num_reqs": len(batch.seq_lens),
        "num_actual_tokens": len(batch.query),
        "max_query_len": batch.max_query_len,
        "max_seq_len": batch.max_seq_len,
        "block_table_tensor": batch.block_table,
        "slot_mapping": batch.slot_mapping,
        "causal": batch.causal_flags
        if "per_request_causal" in batch.case.own_features
        else batch.case.causal,
    }
    return CommonAttentionMetadata(
        **{name: value for name, value in fields.items() if name in known} | needed
    )
