"""Overrides for text generation, and for the classes that serve transformers' own models."""

from __future__ import annotations

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.models.overrides.override import Override

DECODER: Config = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
    "max_position_embeddings": 4096,
}

# For an architecture with no config class, each of these that its code reads.
USUAL: Config = {
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 8),
    **dict.fromkeys(("num_shared_experts", "n_shared_experts", "first_k_dense_replace"), 1),
    **dict.fromkeys(("n_group", "topk_group", "moe_layer_freq"), 1),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 512),
    **dict.fromkeys(("use_bias", "use_qkv_bias", "bias", "qkv_bias"), False),
    **dict.fromkeys(("layer_norm_eps", "layer_norm_epsilon", "norm_eps"), 1e-5),
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "embedding_dropout": 0.0,
    "moe_shared_expert_intermediate_size": 512,
    "scale_emb": 12,
    "scale_depth": 1.4,
    "dim_model_base": 256,
}

_MLA: Config = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_MLA |= {"v_head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 16}
_EXPERTS: Config = {"num_experts": 16, "moe_intermediate_size": 512, "first_k_dense_replace": 1}
_GROUPS: Config = {"n_group": 1, "topk_group": 1}
_BIASED_ROUTER: Config = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_BAILING: Config = _MLA | {"layer_group_size": 2, "head_dim": 128, "hidden_size": 2048}
_BAILING |= {"use_bias": False, "use_qkv_bias": False}
_LONGCAT: Config = {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"}
MIMO: Config = {
    "hybrid_layer_pattern": [0, 1],
    "moe_layer_freq": [0, 1],
    "layernorm_epsilon": 1e-5,
    "sliding_window_size": 128,
    "sliding_window": 128,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "swa_num_attention_heads": 64,
    "swa_num_key_value_heads": 8,
    "add_swa_attention_sink_bias": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_INKLING: Config = {
    **dict.fromkeys(("use_embed_norm", "use_gate_bias", "use_global_scale", "norm_after_topk"), True),
    **dict.fromkeys(("q_bias", "o_bias"), False),
    "gate_activation": "sigmoid",
    "final_logit_softcapping": None,
    "local_layer_ids": [0, 1, 2, 3, 4],
}
_ON_TRITON: Options = {"attention-backend": "TRITON_ATTN"}
_VOUCHED = Override(like_a_checkpoint=True)


def siglip(side: int, patch: int = 14) -> Config:
    return {"vision_config": {"image_size": side, "patch_size": patch, "vision_use_head": False}}


TEXT: dict[str, Override] = {
    "Qwen3ForCausalLM Qwen3MoeForCausalLM BloomForCausalLM": _VOUCHED,
    "AfmoeForCausalLM": Override(config=_GROUPS | {"score_func": "sigmoid", "route_norm": True}),
    "AliceAIForCausalLM": Override(
        like="qwen3_next",
        config={
            "kda_allow_negative_eigenvalues": False,
            "router_score_function": "sigmoid",
            "router_bias_correction": True,
            "block_attn_res_block_size": 2,
            "linear_num_key_heads": 32,
        },
    ),
    "BailingMoeV2_5ForCausalLM": Override(
        config=_BAILING, options={"hf-overrides.model_type": "bailing_hybrid"}
    ),
    "BailingMoeV3ForCausalLM": Override(
        config=_BAILING | {"short_conv_kernel_size": 4, "no_kda_lora": True},
        options={"hf-overrides.model_type": "bailing_hybrid"},
    ),
    "ChatGLMModel ChatGLMForConditionalGeneration": Override(
        config={"original_rope": True, "tie_word_embeddings": False}
    ),
    "DeepseekForCausalLM": Override(
        like="llama",
        config=_GROUPS
        | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "norm_topk_prob": False}
        | {"moe_intermediate_size": 1408, "first_k_dense_replace": 1},
        options={"hf-overrides.model_type": "deepseek"},
    ),
    "DeepseekV2ForCausalLM": Override(
        config=_GROUPS | {"num_experts_per_tok": 6, "first_k_dense_replace": 1}
    ),
    "DeepseekV3ForCausalLM DeepseekV32ForCausalLM GlmMoeDsaForCausalLM": Override(config=_BIASED_ROUTER),
    "DeepseekV4ForCausalLM": Override(config={"topk_method": "noaux_tc"}),
    "DomynEdgeForCausalLM": Override(
        config={"position_layers": ["rope", "nope"], "window_sizes": [[512, 0], [-1, -1]]}
        | {"layer_types": ["sliding_attention", "full_attention"]}
    ),
    "DoryForCausalLM": Override(
        exactly={
            "num_hidden_layers": 4,
            "n_recurrent_layers": 4,
            "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"],
        }
    ),
    "FalconForCausalLM": Override(
        narrow={"ffn_hidden_size": 1024}
    ),  # vLLM takes it to be four times the width
    "FlintForCausalLM": Override(options={"attention-backend": "FLASHINFER"}),
    "Glm4MoeForCausalLM": Override(config={"head_dim": 128}),
    "Glm4MoeLiteForCausalLM": Override(config={"first_k_dense_replace": 1}),
    "Glm5NextForCausalLM": Override(
        config={"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}
        | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 0}
    ),
    "HrmTextForCausalLM": Override(exactly={"num_layers_per_stack": 1, "num_hidden_layers": 8}),
    "HYV3ForCausalLM": Override(
        config={"first_k_dense_replace": 1, "route_norm": True, "qk_norm": True},
        exactly={"expert_hidden_dim": 512},
        narrow={"expert_hidden_dim": 256},
    ),
    "HYV4ForCausalLM": Override(
        config={"num_hidden_layers": 4, "index_n_heads": 32, "layer_types": ["deepseek_sparse_attention"] * 4}
        | {
            "indexer_types": ["full", "full", "shared", "shared"],
            "mlp_layer_types": ["dense", *["sparse"] * 3],
        }
    ),
    "InklingForCausalLM": Override(config=_INKLING),
    "InklingForConditionalGeneration": Override(config={"text_config": _INKLING}),
    "K2HorizonForCausalLM": Override(
        config={
            **dict.fromkeys(("decoder_sparse_step", "layernorm_num_groups"), 1),
            **dict.fromkeys(("moe_gate_bias", "query_key_norm"), True),
            "mlp_only_layers": [0],
            "mova_num_experts": 4,
            "mova_num_experts_per_tok": 2,
            "attention_gate_func": "silu",
            "rope_head_dim": 128,
            "router_scaling_factor": 2.5,
            "router_score_func": "sigmoid",
        }
    ),
    "KimiLinearForCausalLM": Override(
        config=_MLA
        | _EXPERTS
        | {"q_lora_rank": None, "mla_use_nope": True, "num_experts_per_token": 4}
        | {"num_shared_experts": 1},
        exactly={
            "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "short_conv_kernel_size": 4}
            | {"head_dim": 128, "num_heads": 32}
        },
    ),
    "Lfm2ForCausalLM Lfm2BidirectionalModel ColBERTLfm2Model": Override(
        like="lfm2",
        config={"block_dim": 2560, "conv_dim": 2560, "dim": 128},
        exactly={"layer_types": ["conv", "full_attention"]},
    ),
    "Lfm2MoeForCausalLM": Override(exactly={"layer_types": ["conv", "full_attention", "conv"]}),
    "LongcatFlashForCausalLM": Override(config=_LONGCAT),
    "LongcatFlashNgramForCausalLM": Override(
        config=_LONGCAT | {"emb_neighbor_num": 4, "emb_split_num": 4, "ngram_vocab_size_ratio": 2}
    ),
    "MiMoV2FlashForCausalLM MiMoV2ForCausalLM": Override(like="mimo_v2_flash", exactly=MIMO),
    "MiniMaxM2ForCausalLM": Override(
        config={"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True}
    ),
    "MistralLarge3ForCausalLM": Override(like="deepseek_v3"),
    "MistralLarge4ForCausalLM": Override(
        config=_MLA
        | {"q_lora_rank": None, "rope_parameters": {"mscale": 1.0, "mscale_all_dim": 1.0}}
        | {"indexer_norm_eps": 1e-5, "indexer_ssmax_scaling": False}
        | {"scoring_func": "softmax", "topk_method": None, "norm_topk_prob": True}
    ),
    "NemotronForCausalLM": Override(config={"num_key_value_heads": 8}),
    "Param2MoEForCausalLM": Override(
        config={"score_function": "sigmoid"}, options={"hf-overrides.rope_theta": 1e6}
    ),
    "PanguUltraMoEForCausalLM": Override(
        own_class="PanguUltraMoEConfig",
        config={
            "model_type": "pangu_ultra_moe",
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
        },
    ),
    "Plamo3ForCausalLM": Override(
        config={"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 2048}
        | {"interleaved_sliding_window": [2048, None], "rope_local_theta": 1e4}
    ),
    "Qwen4ExpForCausalLM": Override(
        config={"output_gate_type": "sigmoid", "indexer_budget": 2048, "indexer_compress_ratio": 4}
        | {"indexer_head_dim": 128, "indexer_kv_heads": 1, "indexer_n_heads": 4}
        | {"rope_parameters": {"partial_rotary_factor": 0.25}}
    ),
    "Rnj1ForCausalLM": Override(
        config={"rope_parameters": {"chunked_attention": {"rope_type": "default", "rope_theta": 1e4}}},
        exactly={"layer_types": ["chunked_attention", "full_attention"], "num_hidden_layers": 2},
        options=_ON_TRITON,
    ),
    "SolarForCausalLM": Override(
        config={"bskcn_1": [1], "bskcn_2": [1], "bskcn_3": [2], "bskcn_4": [2], "bskcn_tv": [0.9, 0.8]}
    ),
    "Step5ForCausalLM": Override(
        config={
            "head_dim": 192,
            "num_attention_heads": 64,
            "num_attention_groups": 4,
            "share_expert_dim": 512,
        }
        | {"sparse_config": {"enabled": True}, "use_head_wise_attn_gate": True}
        | {"use_moe_router_bias": True, "need_fp32_gate": True}
    ),
    "Step1ForCausalLM": Override(options=_ON_TRITON),
    "Step3TextForCausalLM": Override(exactly={"moe_layers_enum": "1"}),
    "Step3p5ForCausalLM": Override(
        config={"use_moe_router_bias": True, "need_fp32_gate": True, "norm_expert_weight": True}
    ),
}
# Each of these serves whichever model of transformers' its config names.
BACKENDS: dict[str, Override] = {
    "TransformersForCausalLM TransformersEmbeddingModel TransformersForSequenceClassification": Override(
        like="qwen3"
    ),
    "TransformersMoEForCausalLM TransformersMoEEmbeddingModel TransformersMoEForSequenceClassification": (
        Override(like="qwen3_moe")
    ),
    "TransformersMultiModalForCausalLM TransformersMultiModalEmbeddingModel": Override(like="llava"),
    "TransformersMultiModalForSequenceClassification": Override(like="gemma3", config=siglip(896)),
    "TransformersMultiModalForTranscription": Override(like="glmasr"),
    "HunYuanDenseV1ForCausalLM HunYuanMoEV1ForCausalLM": Override(config={"head_dim": 128}),
    "TransformersMultiModalMoEForCausalLM": Override(like="qwen3_vl_moe"),
}
