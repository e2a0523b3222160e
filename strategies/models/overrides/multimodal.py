"""Overrides for models with a tower."""

from __future__ import annotations

from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.models.overrides.override import Override, merged
from vllm_harness.strategies.models.overrides.text import DECODER, MIMO, siglip

_IMAGES, _VIDEOS = "preprocessor_config.json", "video_preprocessor_config.json"
_GEMMA4_TOWER: Config = {"model_type": "gemma4_vision", "num_hidden_layers": 2, "default_output_length": 280}
_TILES: Config = {
    **dict.fromkeys(("dynamic_image_size", "use_thumbnail"), True),
    "min_dynamic_patch": 1,
    "max_dynamic_patch": 2,
    "force_image_size": 448,
    "ps_version": "v2",
    "select_layer": -1,
    "use_msac": False,
    "text_config": {"architectures": ["Qwen2ForCausalLM"]},
    "vision_config": {"qkv_bias": True, "qk_normalization": False, "initializer_factor": 1.0},
}
_TILED = merged(
    _TILES, {"vision_config": {"model_type": "intern_vit_6b", "image_size": 448, "patch_size": 14}}
)
_SQUARE_448: Config = {"size": {"height": 448, "width": 448}}
_GLM_SIZE: Config = {"size": {"shortest_edge": 112 * 112, "longest_edge": 1344 * 1344}}
_GLM_FILES = {_IMAGES: _GLM_SIZE, _VIDEOS: _GLM_SIZE}
_KIMI_MEDIA: Config = {
    "media_proc_cfg": {
        **dict.fromkeys(("image_mean", "image_std"), [0.5] * 3),
        **dict.fromkeys(("in_patch_limit", "in_patch_limit_each_frame"), 4096),
        **dict.fromkeys(("fixed_output_tokens", "in_patch_limit_video", "max_num_frames_each_video")),
        "patch_size": 14,
        "merge_kernel_size": 2,
        "temporal_merge_kernel_size": 4,
        "patch_limit_on_one_side": 512,
        "sample_fps": 2.0,
        "timestamp_mode": "hh:mm:ss.fff",
    }
}
_DEEPSEEK_EXPERTS: Config = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 6}
PALIGEMMA_FILES = {_IMAGES: {"image_seq_length": 256, "size": {"height": 224, "width": 224}}}
QWEN3_OMNI: Config = {
    "vision_config": {"image_size": 768, "apply_vit_abs_pos_embed": True},
    "text_config": {"head_dim": 128},
    "audio_end_token_id": 151670,
}
_GLM_TOKENS = {
    "image_token": "<|image|>",
    "video_token": "<|video|>",
    "video_start_token": "<|begin_of_video|>",
    "video_end_token": "<|end_of_video|>",
}
_PERCEPTION: Config = {
    **dict.fromkeys(("use_abs_posemb", "use_rope2d", "use_ln_pre"), True),
    **dict.fromkeys(("use_cls_token", "use_ln_post"), False),
    "model_type": "perception_encoder",
    "width": 1536,
    "heads": 16,
    "layers": 2,
    "output_dim": None,
    "image_size": 728,
    "patch_size": 14,
    "mlp_ratio": 4,
    "ls_init_value": 0.1,
    "hidden_act": "quick_gelu",
}
_NAVIT: Config = {
    "model_type": "siglip2_navit",
    "hidden_size": 1152,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "image_size": 512,
    "patch_size": 16,
    "num_channels": 3,
    "num_patches": -1,
    "attention_dropout": 0.0,
    "hidden_stride": 2,
    "temporal_patch_size": 1,
    "window_size": 112,
    "fullatt_block_indexes": None,
    **dict.fromkeys(("preserve_original_pe", "use_rope"), True),
}
_RADIO: Config = {"model_type": "c_radio", "patch_size": 16, "args": {"model": "vit_small_patch16_224"}}
_NEMOTRON_VL: Config = {
    "force_image_size": 512,
    "patch_size": 16,
    "template": "n5h_5p5_nanov2",
    "ps_version": "v2",
    "image_tag_type": "internvl",
    "vit_hidden_size": 384,
    "vision_hidden_size": 384,
    "use_thumbnail": True,
    **dict.fromkeys(("norm_mean", "norm_std"), [0.5] * 3),
    "text_config": {"architectures": ["NemotronHForCausalLM"], "dtype": "bfloat16"},
}
_QWEN2: Config = DECODER | {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 151936,
}
_DEEPSEEK_OCR = {
    "language_config": {"architectures": ["DeepseekV2ForCausalLM"], "hidden_size": 1280, "vocab_size": 129280}
    | {
        "num_hidden_layers": 2,
        "num_attention_heads": 10,
        "num_key_value_heads": 10,
        "first_k_dense_replace": 1,
    }
    | dict.fromkeys(("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 0)
    | _DEEPSEEK_EXPERTS
    | {"use_mla": False, "max_position_embeddings": 8192},
    "text_config": ...,
    "tile_tag": "2D",
    "vision_config": {"image_size": 1024},
}
_DEEPSEEK_TOWER: Config = {
    f"vision_{key}": value
    for key, value in {
        "n_layers": 2,
        "dim": 1024,
        "n_heads": 16,
        "inter_dim": 512,
        "rope_theta": 1e4,
        "patch_size": 14,
        "downsample_ratio": 3,
        "max_n_token": 1024,
        "min_pixels": 295936,
        "max_wh_ratio": None,
    }.items()
}
_EVA: Config = {
    "hidden_size": 1792,
    "num_hidden_layers": 2,
    "num_heads": 16,
    "intermediate_size": 512,
    "in_channels": 3,
    "image_size": 1120,
    "patch_size": 14,
    "num_positions": 6401,
    "scaling_factor": 8,
    "dropout_prob": 0.0,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
}
_OVIS_EDGES = ("image_start", "image_end", "video_start", "video_end")
_MIMO_TOKENS = {
    f"{name}_token_id": 151652 + n
    for n, name in enumerate(("vision_start", "vision_end", "image", "video", "video_start", "video_end"))
}
_ROUTED: Config = {"norm_topk_prob": True}

MULTIMODAL: dict[str, Override] = {
    "AriaForConditionalGeneration": Override(config=siglip(980)),
    "BagelForConditionalGeneration": Override(
        config={"vit_config": {"image_size": 980, "patch_size": 14}},
        processed_like="siglip",
        files={_IMAGES: {"size": {"height": 980, "width": 980}}},
    ),
    "CanaryForConditionalGeneration": Override(files={_IMAGES: {"feature_size": 128}}),
    "CohereCompassForConditionalGeneration": Override(
        config={"tie_word_embeddings": True, "text_config": {"tie_word_embeddings": True}}
    ),
    "Cosmos3ForConditionalGeneration": Override(processed_like="qwen3_vl"),
    "DiffusionGemmaForBlockDiffusion": Override(
        config={"vision_config": _GEMMA4_TOWER},
        files={
            "generation_config.json": {
                "stability_threshold": 1,
                "confidence_threshold": 0.005,
                "t_min": 0.4,
                "t_max": 0.8,
                "max_denoising_steps": 4,
                "sampler_config": {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.1},
            }
        },
    ),
    "DotsOCRForCausalLM": Override(
        like="qwen2",
        own_class="DotsOCRConfig",
        config={
            "vision_config": {"num_hidden_layers": 2, "hidden_size": 4096, "temporal_patch_size": 1},
            "image_token_id": 151665,
        },
        processed_like="qwen2_vl",
    ),
    "Eagle2_5_VLForConditionalGeneration": Override(
        like="llava", config=_TILES | siglip(448) | {"downsample_ratio": 0.5}
    ),
    "DeepseekOCRForCausalLM UnlimitedOCRForCausalLM": Override(
        config=_DEEPSEEK_OCR
        | {"projector_config": {"input_dim": 2048, "n_embed": 1280, "projector_type": "linear"}}
    ),
    "DeepseekOCR2ForCausalLM": Override(
        like="deepseek_vl_v2",
        config=_DEEPSEEK_OCR
        | {"projector_config": {"input_dim": 896, "n_embed": 1280, "projector_type": "linear"}},
    ),
    "DeepseekV4ForConditionalGeneration": Override(
        config=_DEEPSEEK_TOWER
        | {"topk_method": "noaux_tc"}
        | {f"span{n}_token_id": 129257 + n for n in range(5)},
        tokens={f"span{n}_token": f"<|place_holder_mm_span_043{n + 1}|>" for n in range(5)},
    ),
    "GLM4VForCausalLM": Override(
        like="chatglm",
        config={"original_rope": True, "tie_word_embeddings": False, "pad_token_id": 151329}
        | {"boi_token_id": 151339, "eoi_token_id": 151340, "padded_vocab_size": 151552}
        | {"vision_config": _EVA},
        tokens={
            "boi_token": "<|begin_of_image|>",
            "pad_token": "<|endoftext|>",
            "eoi_token": "<|end_of_image|>",
        },
    ),
    "Gemma3ForConditionalGeneration ShieldGemma2ForImageClassification": Override(config=siglip(896)),
    "Gemma4ForConditionalGeneration": Override(
        config={"vision_config": _GEMMA4_TOWER, "vision_soft_tokens_per_image": 280}
    ),
    "Gemma4UnifiedForConditionalGeneration": Override(
        config={"vision_config": {"model_type": "gemma4_unified_vision", "num_soft_tokens": 280}}
    ),
    "Glm4vForConditionalGeneration": Override(files=_GLM_FILES, tokens=_GLM_TOKENS),
    "GlmOcrForConditionalGeneration": Override(files=_GLM_FILES, tokens=_GLM_TOKENS, processed_like="glm46v"),
    "Glm4vMoeForConditionalGeneration": Override(
        language="Glm4MoeForCausalLM",
        config={"text_config": {"use_qk_norm": False}},
        files=_GLM_FILES,
        tokens=_GLM_TOKENS,
    ),
    "Glm5NextForConditionalGeneration": Override(language="Glm5NextForCausalLM"),
    "Granite4VisionForConditionalGeneration": Override(
        config=merged(siglip(384, 16), {"vision_config": {"model_type": "siglip_vision_model"}})
        | {"vision_feature_select_strategy": "full", "image_grid_pinpoints": [[384, 768], [768, 384]]}
        | {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
        exactly={"spatial_target_layers": [1, 1, 1, 1]},
    ),
    "GraniteSpeechForConditionalGeneration GraniteSpeechPlusForConditionalGeneration": Override(
        config={"projector_config": {"encoder_hidden_size": 1024}}
    ),
    "HunYuanVLForConditionalGeneration": Override(config={"text_config": {"head_dim": 128}}),
    "Idefics3ForConditionalGeneration": Override(config=siglip(364)),
    "InternVLChatModel H2OVLChatModel NVLM_D SkyworkR1VChatModel": Override(
        like="internvl", own_class="InternVLChatConfig", config=_TILED
    ),
    "QianfanOCRForConditionalGeneration": Override(config=_TILES),
    "InternVLForConditionalGeneration InternS1ForConditionalGeneration": Override(
        like="internvl", files={_IMAGES: _SQUARE_448, _VIDEOS: _SQUARE_448}
    ),
    "Qwen3VLMoeForConditionalGeneration": Override(config={"text_config": _ROUTED}),
    "InternS1ProForConditionalGeneration": Override(
        like="qwen3_vl_moe",
        config={
            "text_config": _ROUTED | {"rope_parameters": {"fope_init_factor": 0.5, "fope_sep_head": True}}
        },
    ),
    "InternS2PreviewForConditionalGeneration": Override(like="qwen3_5_moe"),
    "InternS2MobiusForConditionalGeneration": Override(
        like="qwen3_5_moe",
        own_class="InternS2MobiusConfig",
        processed_like="qwen3_vl",
        config={"model_type": "interns2_mobius", "text_config": {"num_blocks": 2}},
    ),
    "KimiK25ForConditionalGeneration": Override(files={_IMAGES: _KIMI_MEDIA}),
    "KimiK3ForConditionalGeneration KimiK31ForConditionalGeneration": Override(
        language="KimiLinearForCausalLM", files={_IMAGES: _KIMI_MEDIA}, processed_like="kimi_k25"
    ),
    "Lfm3VlForConditionalGeneration": Override(
        tokens={"image_token": "<|image|>", "video_token": "<|video|>"}
    ),
    "Lfm3AudioForConditionalGeneration": Override(
        files={_IMAGES: {"feature_extractor_type": "Lfm3AudioFeatureExtractor"}}
    ),
    "Lfm3OmniForConditionalGeneration": Override(
        processed_like="qwen3_vl", tokens={"image_token": "<|image|>", "video_token": "<|video|>"}
    ),
    "Lfm2VlForConditionalGeneration": Override(language="Lfm2ForCausalLM"),
    "LightOnOCRForConditionalGeneration": Override(like="mistral3"),
    "Llama4ForConditionalGeneration": Override(
        config={"vision_config": {"hidden_size": 1408, "image_size": 336, "vision_output_dim": 4096}}
    ),
    "LlavaOnevisionForConditionalGeneration": Override(
        files={"processor_config.json": {"num_image_tokens": 729}}
    ),
    "MiniMaxM3SparseForConditionalGeneration": Override(
        tokens={"image_token": "]<]image[>[", "video_token": "]<]video[>["}
        | {"image_start_token": "]<]start of image[>[", "image_end_token": "]<]end of image[>["}
    ),
    "MiMoV2OmniForCausalLM": Override(
        like="mimo_v2_flash",
        config={
            "vision_config": {
                "depth": 2,
                "out_hidden_size": 4096,
                "fullatt_block_indexes": [0],
                "vit_window_attn_types": [-1, 0],
                "use_sink": True,
            }
        }
        | _MIMO_TOKENS
        | {"processor_config": _MIMO_TOKENS},
        exactly=MIMO,
    ),
    "NemotronH_Nano_VL_V2 NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Super_Omni_Reasoning_V3 "
    "NemotronH_Omni_Reasoning_V3": Override(
        like="nemotron_h_omni",
        own_class="NemotronH_Nano_VL_V2_Config",
        config=_NEMOTRON_VL | {"vision_config": _RADIO},
    ),
    "Ovis": Override(
        config={"llm_config": _QWEN2, "hidden_size": 1024, "text_config": ...}
        | {
            "visual_tokenizer_config": {
                "model_type": "siglip_visual_tokenizer",
                "hidden_stride": 2,
                "backbone_config": {
                    "model_type": "siglip_vision_model",
                    "num_hidden_layers": 2,
                    "image_size": 448,
                    "patch_size": 14,
                },
            }
        },
        processed_like="siglip",
        files={_IMAGES: _SQUARE_448},
    ),
    "Ovis2_5 Ovis2_6ForCausalLM Ovis2_6_MoeForCausalLM": Override(
        like="ovis2_5",
        own_class="Ovis2_5_Config",
        config={
            "vit_config": _NAVIT,
            "visual_vocab_size": 4096,
            "hidden_size": 4096,
            "text_config": {"architectures": ["Qwen3ForCausalLM"]},
        }
        | {"visual_atom_token_id": 151671}
        | {f"{edge}_token_id": 151672 + n for n, edge in enumerate(_OVIS_EDGES)},
        tokens={f"{name}_token": f"<ovis_{name}>" for name in ("visual_atom", *_OVIS_EDGES)},
        processed_like="siglip",
    ),
    "Step3p7ForConditionalGeneration": Override(
        own_class="Step3p7Config",
        language="Step3p5ForCausalLM",
        config={"vision_config": _PERCEPTION, "text_config": {"architectures": ["Step3p5ForCausalLM"]}},
    ),
    "StepVLForConditionalGeneration": Override(
        like="step3_vl",
        own_class="StepVLConfig",
        config={"vision_config": _PERCEPTION, "model_type": "step_robotics"},
        exactly={"text_config": _QWEN2},
    ),
    "PaliGemmaForConditionalGeneration": Override(files=PALIGEMMA_FILES),
    "Qwen2VLForConditionalGeneration": Override(
        config={"text_config": {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}}
    ),
    "Qwen3ASRForConditionalGeneration": Override(config={"audio_config": {"conv_chunksize": 500}}),
    "Qwen3OmniMoeThinkerForConditionalGeneration": Override(config=QWEN3_OMNI),
    "Qwen3_5ForSlotDecision": Override(
        config={
            "modeling_overrides": {
                "attention": {"full_attention": "block_bidirectional", "linear_attention": "causal"},
                "readout": "slot_lm",
                "n_slots": 4,
            }
        }
    ),
    "Qwen4ExpForConditionalGeneration": Override(
        config={"vision_config": {"deepstack_visual_indexes": []}}, language="Qwen4ExpForCausalLM"
    ),
    "Step3VLForConditionalGeneration": Override(
        config={"text_config": {"architectures": ["Step3TextForCausalLM"]}, "understand_projector_stride": 2},
        language="Step3TextForCausalLM",
    ),
}
