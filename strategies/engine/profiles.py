"""Model profiles: the `config.json` of small models, one for each family that vLLM treats differently."""

from __future__ import annotations

from typing import Any

from vllm_harness.strategies.plain import Json

Config = dict[str, Any]

UNCOMPILED_ARCHITECTURE = "HarnessUncompiledForCausalLM"  # workers register it with vLLM

_DECODER: Config = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


def _model(architecture: str, model_type: str, **settings: Json) -> Config:
    return {"architectures": [architecture], "model_type": model_type, **_DECODER, **settings}


def _without(config: Config, *keys: str) -> Config:
    return {key: value for key, value in config.items() if key not in keys}


_DENSE = _model("LlamaForCausalLM", "llama")
_EXPERTS: Config = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
}

# The head dimensions are the published ones, because MLA kernels take no others.
_MLA = _without(
    _model(
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        num_hidden_layers=2,
        num_key_value_heads=16,
        q_lora_rank=256,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        n_routed_experts=8,
        n_shared_experts=1,
        num_experts_per_tok=2,
        moe_intermediate_size=512,
        first_k_dense_replace=1,
        moe_layer_freq=1,
        n_group=2,
        topk_group=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        num_nextn_predict_layers=1,
    ),
    "head_dim",
)

TARGETS: dict[str, Config] = {
    "dense": _DENSE,
    "qwen3": _model("Qwen3ForCausalLM", "qwen3", head_dim=128, num_key_value_heads=2),
    "mla": _MLA,
    "moe": _model("Qwen3MoeForCausalLM", "qwen3_moe", num_hidden_layers=2, num_key_value_heads=4, **_EXPERTS),
    "dense-mtp": _model("MiMoForCausalLM", "qwen2", num_nextn_predict_layers=1),
    "uncompiled": _model(UNCOMPILED_ARCHITECTURE, "llama"),
    "sliding": _model("MistralForCausalLM", "mistral", sliding_window=512),
    "interleaved": _model(
        "Gemma2ForCausalLM",
        "gemma2",
        head_dim=256,
        num_attention_heads=8,
        num_key_value_heads=4,
        hidden_act="gelu_pytorch_tanh",
        hidden_activation="gelu_pytorch_tanh",
        sliding_window=512,
        layer_types=["sliding_attention", "full_attention"] * 2,
        attn_logit_softcapping=50.0,
        query_pre_attn_scalar=256,
        tie_word_embeddings=True,
    ),
    "hybrid": _model(
        "Qwen3NextForCausalLM",
        "qwen3_next",
        num_hidden_layers=2,
        num_key_value_heads=2,
        head_dim=128,
        layer_types=["linear_attention", "full_attention"],
        linear_conv_kernel_dim=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=4,
        linear_num_value_heads=8,  # twice the key heads, as published
        shared_expert_intermediate_size=512,
        num_nextn_predict_layers=1,
        **_EXPERTS,
    ),
    "mamba": _without(
        _model(
            "Mamba2ForCausalLM", "mamba2", expand=2, num_heads=8, n_groups=2, state_size=64, chunk_size=256
        ),
        "num_attention_heads",
        "num_key_value_heads",
        "intermediate_size",
    ),
    "multimodal": {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "torch_dtype": "bfloat16",
        "image_token_index": 3,
        "text_config": _DENSE,
        "vision_config": {
            "model_type": "clip_vision_model",
            "hidden_size": 512,
            "intermediate_size": 512,
            "num_attention_heads": 8,
            "num_hidden_layers": 2,
            "image_size": 56,
            "patch_size": 14,
        },
    },
    "fp8": _DENSE | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}},
    "gptq": _DENSE
    | {
        "torch_dtype": "float16",
        "quantization_config": {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 128,
            "desc_act": False,
            "sym": True,
        },
    },
    "pooling": _without(
        _model(
            "BertModel",
            "bert",
            hidden_size=512,
            num_attention_heads=8,
            hidden_act="gelu",
            torch_dtype="float32",
        ),
        "num_key_value_heads",
        "head_dim",
    )
    | {"max_position_embeddings": 512, "type_vocab_size": 2},
    # Every published Qwen2 is as wide as its heads together, and vLLM's own class counts on that.
    "classifier": _model("Qwen2ForSequenceClassification", "qwen2", num_labels=2, hidden_size=1024),
}

_BLOCK_DRAFT: Config = {"mask_token_id": 3, "target_layer_ids": [0, 1]}

DRAFTS: dict[str, Config] = {
    "small": _DENSE | {"num_hidden_layers": 1},
    "eagle3": _model(
        "LlamaForCausalLMEagle3",
        "llama",
        num_hidden_layers=1,
        draft_vocab_size=512,
        eagle_aux_hidden_state_layer_ids=[0, 1, 2],
    ),
    "dflash": _model(
        "DFlashDraftModel", "qwen3", num_hidden_layers=1, block_size=5, dflash_config=_BLOCK_DRAFT
    ),
    "dspark": _model(
        "Qwen3DSparkModel",
        "qwen3",
        num_hidden_layers=1,
        markov_rank=16,
        block_size=5,
        dspark_block_size=5,
        **_BLOCK_DRAFT,
    ),
}

# A draft in the speculators format is served as if it were the model, and names its own target.
_SPECULATORS: Config = {
    "architectures": ["Eagle3Speculator"],
    "speculators_model_type": "eagle3",
    "draft_vocab_size": 512,
    "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
    "transformer_layer_config": _without(DRAFTS["small"], "architectures"),
    "speculators_config": {
        "algorithm": "eagle3",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
        "verifier": {"name_or_path": "profile/dense"},
    },
}

_OMNI: Config = {
    "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
    "model_type": "qwen3_omni_moe",
    "torch_dtype": "bfloat16",
    "thinker_config": {
        "model_type": "qwen3_omni_moe_thinker",
        "text_config": _without(TARGETS["moe"], "architectures") | {"model_type": "qwen3_omni_moe_text"},
    },
}

# The search takes these no further than `config`. NAME-draft is the draft that goes with NAME.
CONFIG_ONLY: dict[str, Config] = {
    "speculators": _SPECULATORS,
    "omni": _OMNI,
    "omni-draft": DRAFTS["dspark"]
    | {
        "architectures": ["Qwen3OmniDSparkModel"],
        "num_key_value_heads": 4,
        "target_hidden_size": 256,
        "use_aux_hidden_state": True,
        "markov_head_type": "vanilla",
    },
}

_GEMMA4 = _model(
    "Gemma4ForCausalLM",
    "gemma4_text",
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    global_head_dim=512,
    hidden_activation="gelu_pytorch_tanh",
    hidden_size_per_layer_input=0,
    sliding_window=512,
    layer_types=["sliding_attention", "full_attention"] * 2,
    tie_word_embeddings=True,
)

# A target whose MTP head is a checkpoint of its own, narrower than it, which reads the target's cache.
ASSISTED: dict[str, Config] = {
    "assisted": _GEMMA4,
    "assisted-draft": {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "torch_dtype": "bfloat16",
        "backbone_hidden_size": _GEMMA4["hidden_size"],
        "text_config": _without(_GEMMA4, "architectures")
        | {"hidden_size": 128, "num_kv_shared_layers": 4, "vocab_size_per_layer_input": 0},
    },
}

PROFILES = TARGETS | DRAFTS | CONFIG_ONLY | ASSISTED

# The draft that each of vLLM's own methods expects; "" for a method that takes none.
METHOD_DRAFTS = {
    "ngram": "",
    "ngram_gpu": "",
    "suffix": "",
    "mtp": "",
    "draft_model": "small",
    "eagle": "small",
    "eagle3": "eagle3",
    "dflash": "dflash",
    "dspark": "dspark",
}
MTP_TARGETS = ("mla", "dense-mtp", "hybrid")


_REAL_DEPTH = 16


def deepened(config: Config) -> Config:
    """The changes that give a model as many layers as a small real one has, in the same pattern."""
    if not 0 < config.get("num_hidden_layers", 0) < _REAL_DEPTH:
        return {}
    kinds = (
        {"layer_types": (config["layer_types"] * _REAL_DEPTH)[:_REAL_DEPTH]}
        if "layer_types" in config
        else {}
    )
    return {"num_hidden_layers": _REAL_DEPTH, **kinds}
