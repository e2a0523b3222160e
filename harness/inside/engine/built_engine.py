"""What a started engine chose, and the facts about it that rules need."""

from __future__ import annotations

from typing import Any

from vllm_harness.inside.engine.fingerprint import drafter_fingerprint
from vllm_harness.inside.engine.settings import plain
from vllm_harness.records.facts.engine import AttentionLayer, Built, Memory
from vllm_harness.strategies.engine.factors import TRITON_BACKENDS


def speculator_of(runner: Any) -> Any:
    return getattr(runner, "speculator", None) or getattr(runner, "drafter", None)


def attention_layers(config: Any) -> dict[str, Any]:
    layers = config.compilation_config.static_forward_context
    return {name: layer for name, layer in layers.items() if hasattr(layer, "get_attn_backend")}


def backend_name(layer: Any) -> str:
    backend = layer.get_attn_backend()
    try:
        return str(backend.get_name())
    except NotImplementedError:
        return str(backend.__name__)


def _backends(layers: list[Any]) -> str:
    return "+".join(sorted({backend_name(layer) for layer in layers}))


def choices(config: Any, runner: Any) -> dict[str, str]:
    """Before a runner exists, these are what the config asks for."""
    chosen = {
        "runner": "V2" if getattr(config, "use_v2_model_runner", True) else "V1",
        "graph_mode": str(plain(config.compilation_config.cudagraph_mode)),
    }
    if getattr(runner, "model", None) is None:
        return chosen
    if manager := getattr(runner, "cudagraph_manager", None):
        chosen["graph_mode"] = manager.cudagraph_mode.name
    own = {id(module) for module in _unwrapped(runner.model).modules()}
    layers = attention_layers(config).values()
    chosen["backend"] = _backends([layer for layer in layers if id(layer) in own])
    chosen["draft_backend"] = _backends([layer for layer in layers if id(layer) not in own])
    if (speculator := speculator_of(runner)) is not None:
        chosen["speculator"] = type(speculator).__name__
    return {name: value for name, value in chosen.items() if value}


def engine_facts(config: Any, runner: Any, captured: list[str]) -> Built:
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

    model = _unwrapped(runner.model)
    compiled = any(
        isinstance(module, TorchCompileWithNoGuardsWrapper) and not getattr(module, "do_not_compile", True)
        for module in model.modules()
    )
    manager = getattr(runner, "cudagraph_manager", None)
    return {
        "captured": captured,
        "piecewise_capture": "PIECEWISE" in captured,
        "compiled_submodule": compiled,
        "breakable_graphs": bool(getattr(manager, "use_breakable_cg", False))
        or "Breakable" in type(runner.model).__name__,
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "attention": _attention_facts(config, runner),
        "drafter": (speculator := speculator_of(runner)) and drafter_fingerprint(speculator, model),
    }


def not_triton(config: Any) -> list[str]:
    return sorted({backend_name(layer) for layer in attention_layers(config).values()} - set(TRITON_BACKENDS))


def memory_facts(core: Any) -> tuple[Memory, int]:
    """Also the tokens that the cache would hold on the real GPU, where it is not cut down."""
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    executor, cache, config = core.model_executor, core.scheduler.kv_cache_config, core.vllm_config
    memory = Memory(
        weights=int(executor.runner.model_memory_usage),
        kv_cache=executor.available_bytes,
        available=int(executor.driver_worker.requested_memory),
    )
    if not (cache.kv_cache_groups and executor.given_bytes):
        return memory, 0
    tokens = get_max_concurrency_for_kv_cache_config(config, cache) * config.model_config.max_model_len
    return memory, int(tokens * executor.available_bytes / executor.given_bytes)


def _unwrapped(model: Any) -> Any:
    return model.unwrap() if hasattr(model, "unwrap") else model


def _attention_facts(config: Any, runner: Any) -> list[AttentionLayer]:
    """One entry for each distinct kind of layer."""
    builders = {
        name: group.metadata_builders[0]
        for groups in getattr(runner, "attn_groups", ())
        for group in groups
        for name in group.layer_names
        if getattr(group, "metadata_builders", None)
    }
    entries: list[AttentionLayer] = []
    for name, layer in attention_layers(config).items():
        cache = getattr(layer, "kv_cache", None)
        entry: AttentionLayer = {
            "backend": backend_name(layer),
            "heads": getattr(layer, "num_heads", None),
            "builder_heads": getattr(builders.get(name), "num_heads_q", None),
            "kv_heads": getattr(layer, "num_kv_heads", None),
            "head_size": getattr(layer, "head_size", None),
            "mla": hasattr(layer, "kv_lora_rank"),
            "cache_format": getattr(layer, "kv_cache_dtype", None),
            "cache_dtype": plain(getattr(cache, "dtype", None)),
        }
        if entry not in entries:
            entries.append(entry)
    return entries
