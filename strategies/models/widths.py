"""Makes a shallow config narrow, for a CPU to compute with. Head sizes stay, since kernels mind them."""

from __future__ import annotations

import re

from vllm_harness.strategies.engine.profiles import Config

_HEADS, _MLA_HEADS, _FREE_WIDTH = 4, 16, 256
_AT_MOST = {
    re.compile(pattern): most
    for pattern, most in {
        r"(?!mamba|linear).*(intermediate_size|ffn_(hidden_size|dim))(_mlp|_moe)?|q_lora_rank|n_inner": 256,
        r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
        r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|(mamba_)?n_groups?|zero_expert_num": 2,
        r"topk_group": 1,
        r"router_\w*(size|dim)": 64,
        # So that a short prompt meets them.
        r"sliding_window(_size)?|local_attention": 24,
        r"attention_chunk_size": 64,  # a multiple of any block size that vLLM chooses
        r"(mamba_)?chunk_size": 32,
    }.items()
}
_WITH_THE_WIDTH = re.compile(r"mamba_(n|num)_heads|n_mamba_heads|num_heads|mamba_d_ssm")


def narrowed(config: Config) -> Config:
    width, heads = _first(config, "hidden_size", "n_embd"), _first(config, "num_attention_heads", "n_head")
    new_heads = min(heads, _MLA_HEADS if config.get("kv_lora_rank") else _HEADS)
    is_free = (
        config.get("kv_lora_rank") or not heads or (config.get("head_dim") or width // heads) * heads != width
    )
    new_width = min(width, _FREE_WIDTH) if is_free else width // heads * new_heads

    def narrow(key: str, value: object) -> object:
        if isinstance(value, dict):
            return {name: narrow(name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [narrow(key, item) for item in value]
        if type(value) is not int:
            return value
        if most := next((most for pattern, most in _AT_MOST.items() if pattern.fullmatch(key)), None):
            return min(value, most)
        if re.search(r"attention_heads|^n_head$|(key_value|kv)_heads", key):
            return new_heads if value >= heads else min(value, 2)  # grouped heads stay grouped
        if key.startswith("linear_num_"):
            return 2 * value // config.get("linear_num_key_heads", value)
        if _WITH_THE_WIDTH.fullmatch(key):
            return max(1, value * new_width // width)
        is_a_width = re.search(r"hidden_size|embd|embed|(block|conv)_dim", key) and "position" not in key
        return value // width * new_width if is_a_width and value in (width, 2 * width) else value

    return {key: narrow(key, value) for key, value in config.items()}


def _first(config: Config, *keys: str) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int), 0)


def with_narrow_text(config: Config) -> Config:
    """For a multimodal model. Its encoders stay as they are, but for the width of what they hand over."""
    if not (width := (text := config.get("text_config") or {}).get("hidden_size")):
        return config
    narrow = narrowed(text)

    def fitted(part: Config) -> Config:
        handed = (
            key for key, value in part.items() if value == width and re.search("out|proj|text|llm", key)
        )
        inner = {key: fitted(value) for key, value in part.items() if isinstance(value, dict)}
        return part | inner | dict.fromkeys(handed, narrow["hidden_size"])

    return fitted(config) | {"text_config": narrow}
