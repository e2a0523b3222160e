"""The main factors of an engine case. Each level is one change to the plainest command."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.option_space import Option, OptionSpace
from vllm_harness.strategies.engine.profiles import METHOD_DRAFTS, TARGETS, Config
from vllm_harness.strategies.gpus import CHECKED_GPUS, DEFAULT_GPU
from vllm_harness.strategies.plain import Json

TRITON_BACKENDS = ("TRITON_ATTN", "TRITON_MLA")
METHOD, DRAFT_TOKENS = "speculative-config.method", "speculative-config.num_speculative_tokens"
BACKEND, CACHE_DTYPE, GRAPH_MODE = "attention-backend", "kv-cache-dtype", "compilation-config.cudagraph_mode"
TP, PP, DP = "tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size"
DCP, PCP, EP = "decode-context-parallel-size", "prefill-context-parallel-size", "enable-expert-parallel"


@dataclass(frozen=True)
class Change:
    options: Options = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    model_config: Config = field(default_factory=dict)
    draft_config: Config = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)  # other fields of the case, replaced whole

    @classmethod
    def setting(cls, option: Option, value: Json) -> Change:
        return cls(env={option.name: str(value)}) if option.is_variable else cls({option.name: value})

    @classmethod
    def to(cls, case: EngineCase) -> Change:
        """The change that turns the plainest case into this one, but for its stage and its requests."""
        plain = EngineCase()
        names = ("model", "draft", "gpu", "gpus", "exercises")
        fields = {name: getattr(case, name) for name in names if getattr(case, name) != getattr(plain, name)}
        return cls(case.options, case.env, case.model_config, case.draft_config, fields)


def changed(case: EngineCase, *changes: Change) -> EngineCase:
    tables = {name: dict(getattr(case, name)) for name in ("options", "env", "model_config", "draft_config")}
    fields: dict[str, Any] = {}
    for change in changes:
        fields |= change.fields
        if change.fields.get("model", case.model) != case.model:
            tables["model_config"] = {}
        for name, table in tables.items():
            table |= getattr(change, name)
    return case.replace(**tables, **fields)


def speculation(method: str, tokens: int = 3) -> Change:
    """A method that we do not know gets a plain draft, unless its name says that the target holds one."""
    draft = METHOD_DRAFTS.get(method, "" if method.endswith("mtp") else "small")
    return Change({METHOD: method, DRAFT_TOKENS: tokens}, fields={"draft": draft})


def _each(option: str, *values: Json) -> dict[str, Change]:
    return {str(value): Change({option: value}) for value in values}


_DEFAULT = {"default": Change()}

# The first level of each factor changes nothing. strategies/engine/pairs.jsonl covers each pair of these.
FACTORS: dict[str, dict[str, Change]] = {
    "gpu": _DEFAULT | {name: Change(fields={"gpu": name}) for name in CHECKED_GPUS if name != DEFAULT_GPU},
    "model": _DEFAULT | {name: Change(fields={"model": name}) for name in TARGETS if name != "dense"},
    "dtype": _DEFAULT | _each("dtype", "float16", "float32"),
    "cache": _DEFAULT | _each(CACHE_DTYPE, "fp8", "fp8_e5m2", "float16", "bfloat16"),
    "backend": _DEFAULT
    | _each(BACKEND, *TRITON_BACKENDS, "FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "FLASHMLA"),
    "layout": _DEFAULT
    | {
        "tp": Change({TP: 2}),
        "pp": Change({PP: 2}),
        "tp-dcp": Change({TP: 2, DCP: 2}),
        "wide-dcp": Change({TP: 8, DCP: 2}),
        "pcp": Change({PCP: 2}),
        "tp-ep": Change({TP: 2, EP: True}),
        "dp": Change({DP: 2}),
        "dp-ep": Change({DP: 2, TP: 2, EP: True}),
        "two-nodes": Change({TP: 8, PP: 2, "nnodes": 2}),
        "dp-two-nodes": Change({DP: 4, "data-parallel-size-local": 2}),
    },
    "graphs": _DEFAULT
    | _each(GRAPH_MODE, "PIECEWISE", "FULL", "FULL_DECODE_ONLY")
    | {"eager": Change({"enforce-eager": True}), "uncompiled": Change({"compilation-config.mode": 0})},
    "speculation": _DEFAULT | {name: speculation(name) for name in METHOD_DRAFTS if name != "ngram_gpu"},
    "feature": _DEFAULT
    | {
        "lora": Change({"enable-lora": True}),
        "no-prefix-caching": Change({"enable-prefix-caching": False}),
        "no-chunked-prefill": Change({"enable-chunked-prefill": False}),
        "async": Change({"async-scheduling": True}),
        "small-budget": Change({"max-num-batched-tokens": 128, "max-num-seqs": 32}),
        "large-blocks": Change({"block-size": 128}),
        "quantized": Change({"quantization": "fp8"}),
    },
}

# Valid variations of a decoder's config.json.
MODEL_VARIATIONS: dict[str, tuple[Config, ...]] = {
    "heads": tuple(
        {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
        for heads, kv_heads in ((16, 16), (16, 1), (32, 4), (8, 2), (64, 1), (4, 4))
    ),
    "head size": tuple({"head_dim": size} for size in (128, 32, 80, 96, 192, 256, 512, 72)),
    "value heads": ({"linear_num_value_heads": 4}, {"linear_num_value_heads": 12}),
    "dtype": ({"torch_dtype": "float16"}, {"torch_dtype": "float32"}),
    "length": ({"max_position_embeddings": 512}, {"max_position_embeddings": 131072}),
    "embeddings": ({"tie_word_embeddings": True}, {"vocab_size": 1001}),
}
# A draft that was made for another target, or differs from its own as published ones do.
DRAFT_VARIATIONS: tuple[Config, ...] = (
    {"hidden_size": 128},
    {"vocab_size": 2048},
    {"num_attention_heads": 8, "num_key_value_heads": 8},
    {"head_dim": 128},
    {"max_position_embeddings": 512},
    {"torch_dtype": "float16"},
    {"tie_word_embeddings": True},
)
# Rows as wide as those of each family's large published models.
WIDEST: dict[str, Config] = {
    "dense": {"intermediate_size": 28672, "num_attention_heads": 128, "head_dim": 128},
    "moe": {"moe_intermediate_size": 14336},
    "hybrid": {"linear_num_key_heads": 16, "linear_num_value_heads": 64},
    "mamba": {"hidden_size": 8192, "num_heads": 256},
}
VARIED_KEYS = frozenset(
    key
    for variations in (*MODEL_VARIATIONS.values(), DRAFT_VARIATIONS, WIDEST.values())
    for config in variations
    for key in config
)


def variations_of(model: str) -> list[Config]:
    """Those that mean something for a profile: MLA, for one, has no `head_dim` to vary."""
    profile = TARGETS.get(model, {})
    allowed = set(profile) - ({"num_key_value_heads"} if "kv_lora_rank" in profile else set())
    allowed -= set() if "num_key_value_heads" in profile else {"head_dim"}
    return [
        config for variations in MODEL_VARIATIONS.values() for config in variations if set(config) <= allowed
    ]


def factors_of(space: OptionSpace, models: tuple[Change, ...] = ()) -> dict[str, list[Change]]:
    """FACTORS, with the levels that only this target has, and the user's models in place of ours."""
    levels = {name: list(factor.values()) for name, factor in FACTORS.items()}
    for name, option in (("cache", CACHE_DTYPE), ("backend", BACKEND), ("graphs", GRAPH_MODE)):
        levels[name] += [
            Change({option: value}) for value in space.words(option) if value not in FACTORS[name]
        ]
    levels["speculation"] += [
        speculation(method) for method in space.words(METHOD) if method not in FACTORS["speculation"]
    ]
    switch = "VLLM_USE_V2_MODEL_RUNNER"
    levels["runner"] = [Change(), *(Change(env={switch: value}) for value in space.words(switch))]
    return levels | ({"model": list(models)} if models else {})


def is_ordinary(case: EngineCase) -> bool:
    """Whether it sets only what the main factors do, as many users' commands do."""
    levels = [change.options for factor in FACTORS.values() for change in factor.values()]
    return all(any(level.get(name) == value for level in levels) for name, value in case.options.items())
