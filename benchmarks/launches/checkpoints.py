"""The config.json of large published models, written from their papers and model cards."""


def model(architecture, model_type, layers, hidden, heads, kv_heads, mlp, vocabulary, context, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        **more,
    }


def with_a_tower(architecture, model_type, text, vision, **more):
    text = {key: value for key, value in text.items() if key != "architectures"}
    whole = {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}
    return whole | {"text_config": text, "vision_config": vision, **more}


def yarn(factor, original, **more):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **more}


BLOCK_FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
LLAMA_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA_8B = model(
    "LlamaForCausalLM", "llama", 32, 4096, 32, 8, 14336, 128256, 131072, rope_parameters=LLAMA_ROPE
)
LLAMA_70B = LLAMA_8B | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "intermediate_size": 28672,
}
QWEN_32B = model("Qwen3ForCausalLM", "qwen3", 64, 5120, 64, 8, 25600, 151936, 40960, head_dim=128)
QWEN_30B = model("Qwen3MoeForCausalLM", "qwen3_moe", 48, 2048, 32, 4, 6144, 151936, 40960) | {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN_235B = QWEN_30B | {
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "moe_intermediate_size": 1536,
}
DEEPSEEK_V3 = (
    model("DeepseekV3ForCausalLM", "deepseek_v3", 61, 7168, 128, 128, 18432, 129280, 163840)
    | BLOCK_FP8
    | {
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 3,
        "moe_layer_freq": 1,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
        "rope_parameters": yarn(40, 4096, rope_theta=10000, mscale=1.0, mscale_all_dim=1.0),
    }
)
DEEPSEEK_V32 = DEEPSEEK_V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
GPT_OSS_120B = model("GptOssForCausalLM", "gpt_oss", 36, 2880, 64, 8, 2880, 201088, 131072) | {
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "quantization_config": {"quant_method": "mxfp4"},
}
QWEN_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 5000000, "mrope_interleaved": True}
GATED_DELTA = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

CHECKPOINTS = {
    "Llama-3.1-8B": LLAMA_8B,
    "Llama-3.3-70B": LLAMA_70B,
    "Qwen3-32B": QWEN_32B,
    "Qwen3-32B-AWQ": QWEN_32B
    | {
        "dtype": "float16",
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    },
    "Qwen3-30B-A3B": QWEN_30B,
    "Qwen3-235B-A22B-FP8": QWEN_235B | BLOCK_FP8,
    "Qwen3-Next-80B": model("Qwen3NextForCausalLM", "qwen3_next", 48, 2048, 16, 2, 5120, 151936, 262144)
    | GATED_DELTA
    | {"num_experts": 512, "num_experts_per_tok": 10},
    "Qwen3-Embedding-8B": model("Qwen3ForCausalLM", "qwen3", 36, 4096, 32, 8, 12288, 151665, 40960),
    "Qwen3-VL-8B": with_a_tower(
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl",
        model("", "qwen3_vl_text", 36, 4096, 32, 8, 12288, 151936, 262144)
        | {"rope_parameters": QWEN_ROPE | {"mrope_section": [24, 20, 20]}},
        QWEN_TOWER | {"out_hidden_size": 4096, "deepstack_visual_indexes": [8, 16, 24]},
        image_token_id=151655,
        video_token_id=151656,
        vision_start_token_id=151652,
        vision_end_token_id=151653,
    ),
    "Qwen3.5-35B-A3B": with_a_tower(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        model("", "qwen3_5_moe_text", 40, 2048, 16, 2, 512, 248320, 262144)
        | GATED_DELTA
        | {"num_experts": 256, "num_experts_per_tok": 8}
        | {"rope_parameters": QWEN_ROPE | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}},
        QWEN_TOWER | {"out_hidden_size": 2048, "deepstack_visual_indexes": []},
        image_token_id=248056,
        video_token_id=248057,
        vision_start_token_id=248053,
        vision_end_token_id=248054,
    ),
    "DeepSeek-V3": DEEPSEEK_V3,
    "DeepSeek-V3.2": DEEPSEEK_V32,
    "DeepSeek-V4-Flash": model("DeepseekV4ForCausalLM", "deepseek_v4", 43, 4096, 64, 1, 2048, 129280, 1048576)
    | {
        "expert_dtype": "fp4",
        "quantization_config": BLOCK_FP8["quantization_config"] | {"scale_fmt": "ue8m0"},
    },
    "Kimi-K2": DEEPSEEK_V3
    | {
        "model_type": "kimi_k2",
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "n_routed_experts": 384,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "vocab_size": 163840,
        "num_nextn_predict_layers": 0,
    },
    "GLM-5-FP8": DEEPSEEK_V32
    | model("GlmMoeDsaForCausalLM", "glm_moe_dsa", 78, 6144, 64, 64, 12288, 154880, 202752)
    | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
    | {"n_group": 1, "topk_group": 1, "rope_parameters": {"rope_type": "default", "rope_theta": 1000000}},
    "GLM-4.5-Air": model("Glm4MoeForCausalLM", "glm4_moe", 46, 4096, 96, 8, 10944, 151552, 131072)
    | {"head_dim": 128, "n_routed_experts": 128, "moe_intermediate_size": 1408, "attention_bias": True},
    "gpt-oss-120b": GPT_OSS_120B,
    "gpt-oss-20b": GPT_OSS_120B | {"num_hidden_layers": 24, "num_local_experts": 32},
    "Mixtral-8x7B": model("MixtralForCausalLM", "mixtral", 32, 4096, 32, 8, 14336, 32000, 32768),
    "gemma-3-27b": with_a_tower(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        model("", "gemma3_text", 62, 5376, 32, 16, 21504, 262208, 131072, head_dim=128, sliding_window=1024),
        {
            "model_type": "siglip_vision_model",
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
            "image_size": 896,
            "patch_size": 14,
            "vision_use_head": False,
        },
        mm_tokens_per_image=256,
        image_token_index=262144,
        boi_token_index=255999,
        eoi_token_index=256000,
    ),
    "gemma-4-31b": with_a_tower(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        model("", "gemma4_text", 60, 5376, 32, 16, 21504, 262144, 262144, head_dim=256, sliding_window=1024)
        | {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
        | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        {
            "model_type": "gemma4_vision",
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "head_dim": 72,
            "default_output_length": 280,
        },
        vision_soft_tokens_per_image=280,
        image_token_id=258880,
        boi_token_id=255999,
        eoi_token_id=258882,
        audio_token_id=258881,
        video_token_id=258884,
    ),
    "Llama-4-Scout": with_a_tower(
        "Llama4ForConditionalGeneration",
        "llama4",
        model("", "llama4_text", 48, 5120, 40, 8, 8192, 202048, 10485760, num_local_experts=16),
        {
            "hidden_size": 1408,
            "intermediate_size": 5632,
            "num_hidden_layers": 34,
            "num_attention_heads": 16,
            "image_size": 336,
            "patch_size": 14,
            "vision_output_dim": 4096,
        },
        image_token_index=200092,
        boi_token_index=200080,
        eoi_token_index=200081,
    ),
}
