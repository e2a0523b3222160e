"""Overrides for drafts. `config` changes the host's config, and `exactly` that of a draft with its own."""

from __future__ import annotations

from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.models.overrides.override import Override
from vllm_harness.strategies.models.sizes import VOCABULARY

_SELECTOR: Config = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 64, "selector_top_k": 8}
_LILICORR: Config = {
    f"lilicorr_{key}": value
    for key, value in {
        "hidden_size": 256,
        "candidate_topk": 8,
        "num_heads": 4,
        "mlp_ratio": 2,
        "factor_dim": 32,
        "vector_eps": 1e-6,
        "logit_scale": 1.0,
        "num_layers": 1,
    }.items()
}

DRAFTS: dict[str, Override] = {
    "DeepSeekMTPModel EagleDeepSeekMTPModel": Override(beside="DeepseekV3ForCausalLM"),
    "DFlash2DraftModel": Override(exactly={"dflash_config": _SELECTOR}),
    "DFlash2BeamDraftModel": Override(
        beside="BeamForCausalLM",
        exactly={
            "dflash_config": _SELECTOR | {"final_logit_softcapping": 30.0},
            "head_dim": 128,
            "is_causal": False,
        },
    ),
    "DFlash2RicursiveDraftModel": Override(exactly={"dflash_config": _SELECTOR, "no_rope_layers": [0]}),
    "DSparkDraftModel": Override(
        beside="DeepseekV4ForCausalLM",
        in_the_host=True,
        config={"dspark_target_layer_ids": [0, 1, 2], "dspark_markov_rank": 64, "dspark_block_size": 4}
        | {"dspark_noise_token_id": 3},
    ),
    "DSparkMiniMaxDraftModel": Override(
        beside="MiniMaxM3SparseForCausalLM",
        exactly={"dspark_markov_rank": 64, "dspark_ffn_hidden_size": 512, "dspark_use_dense_ffn": True},
    ),
    "DSpineDraftModel": Override(
        method="dflash",
        exactly={"dflash_config": {"transfer_dim": 64, "transition_top_k": 8, "message_dim": 64}},
    ),
    "Eagle3DeepseekV2ForCausalLM Eagle3DeepseekV3ForCausalLM": Override(
        beside="DeepseekV2ForCausalLM", exactly={"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    ),
    "EagleCohereForCausalLM": Override(beside="Cohere2ForCausalLM"),
    "EagleLlama4ForCausalLM": Override(
        exactly=dict.fromkeys(("yoco_global_kv_layer", "yoco_local_kv_layer"))
        | {"moe_layers": [], "draft_vocab_size": VOCABULARY}
    ),
    "ErnieMTPModel": Override(beside="Ernie4_5_MoeForCausalLM"),
    "Exaone4_5_MTP": Override(config={"vocab_size": 266240}),
    "ExtractHiddenStatesModel": Override(
        method="extract_hidden_states",
        in_the_host=True,
        options={
            "speculative-config.num_speculative_tokens": 1,
            "speculative-config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids": [1, 2],
        },
    ),
    "Glm5NextMTPModel": Override(beside="Glm5NextForConditionalGeneration"),
    "HYV4DFlyModel": Override(
        beside="HYV4ForCausalLM",
        in_the_host=True,
        config={"dfly_num_hidden_layers": 1, "dfly_mask_token_id": 3, "dfly_target_layer_ids": [0, 1]}
        | {"dfly_target_index_layer": 1, "dfly_target_kv_layers": [1]},
    ),
    "InklingMTPModel": Override(config={"mtp_config": {"num_nextn_predict_layers": 1}}),
    "K3DSparkModel": Override(
        beside="KimiLinearForCausalLM",
        exactly={
            "model_type": "k3_dspark",
            "num_target_layers": 2,
            "mla_use_nope": False,
            "q_lora_rank": 1536,
        },
    ),
    "LiLiCorrDraftModel": Override(method="dflash", exactly={"dflash_config": _LILICORR}),
    "DFlashLagunaForCausalLM": Override(exactly={"draft_vocab_size": VOCABULARY}),
    "InternS2MobiusMTP": Override(
        config={"text_config": {"mtp_num_experts": 8, "mtp_num_experts_per_tok": 2}}
    ),
    "MuseGlimmerAssistantModel Qwen3XPressModel": Override(method="dflash"),
    "OpenPanguMTPModel": Override(beside="PanguUltraMoEForCausalLM"),
    "Qwen3OmniDSparkModel": Override(
        options={"speculative-config.num_speculative_tokens": 5},
        exactly={"use_aux_hidden_state": True, "sample_from_anchor": True, "markov_head_type": "vanilla"},
    ),
}
