"""The `config.json` files of the `run` stage: models so small that a case takes a second."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm_harness.strategies.engine.profiles import Config

_SIZES: Config = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 61,  # vLLM pads it to 64, which leaves room for tokens that do not exist
    "max_position_embeddings": 128,
}
_LAYERS = 2

TARGET: Config = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "num_hidden_layers": _LAYERS,
    **_SIZES,
}
MTP_TARGET = TARGET | {
    "model_type": "qwen2",
    "architectures": ["MiMoForCausalLM"],
    "num_nextn_predict_layers": 1,
}

# Its kernels take only these sizes of head, and only bfloat16.
SPARSE_TARGET = TARGET | {
    "model_type": "hy_v4",
    "architectures": ["HYV4ForCausalLM"],
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
    "index_n_heads": 32,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "layer_types": ["deepseek_sparse_attention"] * _LAYERS,
    "mlp_layer_types": ["dense"] * _LAYERS,
    "dfly_num_hidden_layers": 1,
    "dfly_mask_token_id": 60,
    "dfly_target_layer_ids": [0, 1],
    "dfly_target_index_layer": 1,
    "dfly_target_kv_layers": [1],
    "dfly_intermediate_size": 128,
}

# Two layers: in the first, a token's KV does not depend on what attention read, which hides mistakes.
PLAIN_DRAFT = TARGET | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
_BLOCK_DRAFT = {"mask_token_id": 60, "target_layer_ids": [0, 1]}
DRAFTS: dict[str, Config] = {
    "draft_model": TARGET,
    "eagle": PLAIN_DRAFT,
    "eagle3": PLAIN_DRAFT
    | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        "draft_vocab_size": 48,
    },
    "dflash": TARGET | {"architectures": ["DFlashDraftModel"], "dflash_config": _BLOCK_DRAFT},
    "dspark": TARGET
    | _BLOCK_DRAFT
    | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 8, "block_size": 5, "dspark_block_size": 5},
}


def resized_for(target: Config, draft: Config) -> Config:
    """A draft's config with the sizes of a small target. Every setting that is not a size is kept."""
    layers = min(draft.get("num_hidden_layers", 1), _LAYERS)
    resized = {key: _resized(key, value, target) for key, value in draft.items()}
    if draft.get("layer_types"):
        resized["layer_types"] = draft["layer_types"][:layers]
    return resized | {key: target[key] for key in _SIZES if key in target} | {"num_hidden_layers": layers}


def _resized(key: str, value: Any, target: Config) -> object:
    vocab = target["vocab_size"]
    if isinstance(value, Mapping):
        return {inner: _resized(inner, item, target) for inner, item in value.items()}
    if key == "target_hidden_size":
        return target["hidden_size"]
    if key == "draft_vocab_size" and value:
        return min(value, vocab * 3 // 4)
    if key.endswith("token_id") and isinstance(value, int | list):
        return (
            [min(token, vocab - 1) for token in value] if isinstance(value, list) else min(value, vocab - 1)
        )
    if key.endswith("layer_ids") and value:
        # EAGLE-3 counts the embeddings as a layer, so it has one more to choose from.
        return list(range(min(len(value), target["num_hidden_layers"] + key.startswith("eagle"))))
    return value
