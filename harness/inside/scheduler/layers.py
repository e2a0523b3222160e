"""Describes a trace's layers to vLLM, and reads back how it grouped them."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_harness.inside.scheduler.shadow import AttentionGroup, Checkpoint, Group, MambaGroup, Pool
from vllm_harness.strategies.scheduler.case import Layer, Trace

_HEAD = 64
# Since 0.35.0 a layer names its manager. Before, the class of its spec did.
_NAMES_MANAGER = hasattr(interface, "KVCacheLayerConfig")
# Since 0.36.0 each step names the blocks in which a prefill saves a state. Before, the worker chose them.
STEP_NAMES_CHECKPOINTS = hasattr(SchedulerOutput, "mamba_prefill_checkpoints")
_ATTENTION = {
    "full": ("FullAttention", ""),
    "sliding": ("SlidingWindow", "sliding_window"),
    "chunked": ("ChunkedLocalAttention", "attention_chunk_size"),
}


def _named(trace: Trace) -> dict[str, Layer]:
    return {f"model.layers.{number}.mixer": layer for number, layer in enumerate(trace.layers)}


def _mamba_mode(config: Any) -> str:
    cache = config.cache_config
    return getattr(cache, "mamba_cache_mode", "align") if cache.enable_prefix_caching else "none"


def layer_specs(trace: Trace, config: Any) -> dict[str, Any]:
    """Pages are all of one size, as a platform makes them for a hybrid model."""
    if trace.has("mamba") and config.cache_config.enable_prefix_caching:
        config.cache_config.mamba_block_size = trace.block_size
    return {
        name: (_mamba if layer.kind == "mamba" else _attention)(layer, trace.block_size, config)
        for name, layer in _named(trace).items()
    }


def _attention(layer: Layer, block_size: int, config: Any) -> Any:
    family, span = _ATTENTION[layer.kind]
    spans = {span: layer.span} if span else {}
    shape = {"num_kv_heads": 1, "head_size": _HEAD // layer.scale, "dtype": torch.bfloat16}
    if _NAMES_MANAGER:
        spec = interface.AttentionSpec(block_size=block_size * layer.scale, **shape)
        return getattr(managers, f"{family}Manager").layer_config(spec, **spans)
    return getattr(interface, f"{family}Spec")(block_size=block_size * layer.scale, **shape, **spans)


def _mamba(layer: Layer, block_size: int, config: Any) -> Any:
    cache, drafts = config.cache_config, getattr(config.speculative_config, "num_speculative_tokens", 0)
    shape = {"block_size": cache.mamba_block_size, "shapes": ((2 * block_size * _HEAD,),)}
    spec = interface.MambaSpec(dtypes=(torch.bfloat16,), **shape)
    if not _NAMES_MANAGER:
        return dataclasses.replace(
            spec, mamba_cache_mode=cache.mamba_cache_mode, num_speculative_blocks=drafts
        )
    saves = bool(layer.span and cache.enable_prefix_caching)
    return managers.MambaManager.layer_config(
        spec,
        enable_prefix_caching=cache.enable_prefix_caching,
        num_speculative_blocks=drafts,
        num_prefill_checkpoint_blocks=int(saves),
        prefill_checkpoint_alignment=layer.span if saves else None,
    )


def shadow_groups(trace: Trace, config: Any, cache: Any, pool: Pool) -> list[Group]:
    """What a group reads follows from its layers, whichever manager vLLM gave it."""
    groups: list[Group] = []
    for index, group in enumerate(cache.kv_cache_groups):
        layers = [_named(trace)[name] for name in group.layer_names]
        size = getattr(group, "kv_cache_spec", group).block_size
        if layers[0].kind == "mamba":
            checkpoint = _checkpoint(layers[0], size, config, cache)
            groups.append(MambaGroup(pool, index, size, _mamba_mode(config), checkpoint))
        else:
            groups.append(AttentionGroup(pool, index, size * trace.context_ranks, layers))
    return groups


def _checkpoint(layer: Layer, block_size: int, config: Any, cache: Any) -> Checkpoint:
    """Where a prefill saves a state on its way is for the worker's own code to say."""
    if STEP_NAMES_CHECKPOINTS or not (layer.span and _NAMES_MANAGER):
        return lambda start, end: None
    from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints

    def checkpoint(start: int, end: int) -> tuple[int, int] | None:
        [offset], [column] = compute_mamba_prefill_checkpoints(
            seq_lens=[end],
            query_lens=[end - start],
            hash_block_size=cache.hash_block_size,
            mamba_block_size=block_size,
            checkpoint_alignment=layer.span,
            cache_hit_alignment_tokens=cache.cache_hit_alignment_tokens,
            num_hash_lookahead_tokens=config.num_hash_lookahead_tokens,
        )
        return (column, start + offset) if offset else None

    return checkpoint
