"""Makes a config.json small, and keeps its structure: each kind of layer, its experts and its towers."""

from __future__ import annotations

import re
from typing import Any

from vllm_harness.strategies.engine.profiles import Config

VOCABULARY = 2048  # one size for all, since the sampler's kernels are compiled for each
_LARGE_VOCABULARY = 266240  # for models that hold the ids of their placeholders in their code
_MOST_LAYERS, _WIDEST_MLP = 8, 512
_DEPTH = re.compile(r"(num_(hidden_|encoder_|decoder_)?|n_|encoder_|decoder_)layers?|depth|layers")
_MLP_WIDTH = re.compile(
    r"(?!mamba|linear|hidden_size).*(intermediate_size|ffn_(hidden_size|dim))(_mlp|_moe)?"
)
_VOCABULARY = re.compile(r"(padded_|unpadded_|org_)?vocab_size(_per_layer_input)?")
_TOKEN = re.compile(r".*(token_(ids?|index)|_index|(pad|bos|eos)_id)")
_PERIOD = re.compile(r".*(interval|_pattern|every_n_layers|layer_(period|freq|step)|sparse_step)")
_DENSE_FIRST = re.compile(
    r"first_k_dense_replace|num_dense_layers|n_dense_first_layers|moe_layer_start_index"
)
_LAYER_NUMBERS = re.compile(
    r"(?!num_|n_).*(layers|(layer|block|attn|visual)_?(ids|idx|idxs|indices|indexes))"
)


def has_towers(config: Config) -> bool:
    towers = re.compile(
        r"(vision|visual|audio|vit|thinker|encoder)\w*_conf(ig)?|num_mel_bins|vision_n_layers"
    )
    return any(towers.fullmatch(key) and value for key, value in whole_model(config).items())


def whole_model(config: Config) -> Config:
    """Some configs only wrap that of the model with the towers."""
    return config.get("vlm_config") or config


def shallow(config: Config, *, keeps_token_ids: bool, narrow: bool = True, stages: int = 1) -> Config:
    """Few layers for each pipeline stage, and a small vocabulary. Of the widths, only an MLP's is cut."""
    small: Config = {}
    for key, value in _with_few_layers(config, stages).items():
        if isinstance(value, dict):
            value = shallow(value, keeps_token_ids=keeps_token_ids, narrow=narrow, stages=stages)
        elif narrow and type(value) is int and _MLP_WIDTH.fullmatch(key) and "vocab_size" in config:
            value = min(value, _WIDEST_MLP)
        elif type(value) is int and _VOCABULARY.fullmatch(key) and value > VOCABULARY:
            value = max(value, _LARGE_VOCABULARY) if keeps_token_ids else VOCABULARY
        elif _TOKEN.fullmatch(key) and not keeps_token_ids:
            value = [_token(item) for item in value] if isinstance(value, list) else _token(value)
        small[key] = value
    return small


def first_layers(config: Config, stages: int) -> Config:
    """Nothing but the depth is cut."""
    inner = {
        key: first_layers(value, stages)
        for key, value in config.items()
        if key.endswith("_config") and isinstance(value, dict)
    }
    return _with_few_layers(config, stages) | inner


def last_layer(config: Config) -> Config:
    """The config of a model that has only that one."""
    depth = depth_of(config)
    kinds = {key: value[-1:] for key, value in config.items() if _is_for_each_layer(key, value, depth)}
    kinds = {key: value for key, value in kinds.items() if "layer" in key or key.endswith("types")}
    special: Config = {"per_layer_config": {}} if "per_layer_config" in config else {}
    return config | kinds | special | {"num_hidden_layers": 1}


def depth_of(config: Config) -> int:
    text = inner if isinstance(inner := config.get("text_config"), dict) else config
    return next((value for key, value in text.items() if _DEPTH.fullmatch(key) and type(value) is int), 0)


def _token(token: Any) -> Any:
    return VOCABULARY - 1 - token % 256 if type(token) is int and token >= VOCABULARY else token


def _with_few_layers(config: Config, stages: int) -> Config:
    """As many first layers as show every kind. A prefix still agrees with any rule that made the lists."""
    depths = {key: value for key, value in config.items() if _DEPTH.fullmatch(key) and type(value) is int}
    full = depths.get("num_hidden_layers") or max(depths.values(), default=0)
    if full <= 2:
        return config
    for_each = {key: value for key, value in config.items() if _is_for_each_layer(key, value, full)}
    numbered = {
        key: value
        for key, value in config.items()
        if key not in for_each and _LAYER_NUMBERS.fullmatch(key) and _are_numbers(value)
    }
    firsts = [
        max(map([repr(item) for item in kinds].index, map(repr, kinds[:full]))) + 1
        for kinds in for_each.values()
        if len({repr(item) for item in kinds}) <= 4
    ]
    counts = {key: value for key, value in config.items() if type(value) is int}
    firsts += [value for key, value in counts.items() if _PERIOD.fullmatch(key)]
    firsts += [value + 1 for key, value in counts.items() if _DENSE_FIRST.fullmatch(key)]
    firsts += [min(value) + 1 for value in numbered.values() if min(value) < 4]
    depth = min(full, stages * max([2, *(first for first in firsts if first <= _MOST_LAYERS)]))
    changes: Config = {}
    if counts.get("num_kv_shared_layers"):  # a layer of each kind, and then one that borrows its cache
        changes["num_kv_shared_layers"], depth = depth, 2 * depth
    changes |= {key: max(1, depth * value // full) for key, value in depths.items()}
    changes |= {key: value[:depth] + value[full:] for key, value in for_each.items()}
    changes |= {key: [n for n in value if n < depth] or [depth - 1] for key, value in numbered.items()}
    if isinstance(special := config.get("per_layer_config"), dict):
        changes["per_layer_config"] = {key: item for key, item in special.items() if int(key) < depth}
    return config | changes


def _is_for_each_layer(key: str, value: object, depth: int) -> bool:
    """Some lists go on, for the layers that draft."""
    is_sequence = isinstance(value, list) or key.endswith("pattern")
    return is_sequence and isinstance(value, list | str) and 0 <= len(value) - depth <= (depth > 8) * 3


def _are_numbers(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)
