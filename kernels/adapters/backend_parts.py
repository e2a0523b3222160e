"""What the model runner would give an attention backend."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_harness.kernels.adapters.target import Lacks
from vllm_harness.kernels.batch import Batch

LAYER = "model.layers.0.self_attn.attn"


class StandIn(SimpleNamespace):
    """An object that cannot be vLLM's own here, with only what vLLM is known to read."""


@functools.cache
def _default_config() -> Any:
    from vllm.config import VllmConfig

    return VllmConfig()


@functools.cache
def _model_config(dtype: torch.dtype, **settings: object) -> Any:
    from vllm.config import ModelConfig

    model = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model | settings))
        return ModelConfig(folder, dtype=dtype, skip_tokenizer_init=True)


def engine_config(batch: Batch, **model: object) -> Any:
    """Return vLLM's default config, around a one-layer model of the case's sizes."""
    from vllm.config import SpeculativeConfig

    case = batch.case
    config = copy.copy(_default_config())
    config.model_config = _model_config(
        batch.dtype,
        hidden_size=case.heads * case.head_size,
        num_attention_heads=case.heads,
        num_key_value_heads=case.kv_heads,
        head_dim=case.head_size,
        **model,
    )
    for part, changes in {
        "model_config": {"max_model_len": batch.max_seq_len},
        "scheduler_config": {"max_num_seqs": len(batch.seq_lens)},
        "cache_config": {"block_size": case.block_size, "cache_dtype": cache_dtype_name(batch)},
        "compilation_config": {"static_forward_context": {}, "cudagraph_mode": None, "custom_ops": ["none"]},
    }.items():
        setattr(config, part, copy.copy(getattr(config, part)))
        vars(getattr(config, part)).update(changes)
    if 1 < batch.max_query_len <= 8:  # short queries are those of speculative decoding
        config.speculative_config = SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=batch.max_query_len - 1,
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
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
