"""Overrides for models that embed, classify or rank."""

from __future__ import annotations

from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.models.overrides.multimodal import PALIGEMMA_FILES, QWEN3_OMNI
from vllm_harness.strategies.models.overrides.override import Override
from vllm_harness.strategies.models.overrides.text import siglip

_NOMIC = {
    **dict.fromkeys(("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias", "rotary_emb_interleaved"), False),
    "activation_function": "swiglu",
    "rotary_emb_scale_base": None,
    "layer_norm_epsilon": 1e-12,
    "n_inner": 512,
    "n_embd": 768,
    "n_layer": 2,
    "max_trained_positions": 2048,
}


def _joint_head(width: int) -> Config:
    sizes = {"hidden_size": width, "width": 256, "routing_layers": 1, "layers": 1, "heads": 4}
    return {"joint_head_config": sizes | {"feedforward": 512}}


POOLING: dict[str, Override] = {
    "XLMRobertaModel": Override(like="xlm-roberta", config={"position_embedding_type": "absolute"}),
    "ColBERTJinaRobertaModel": Override(
        like="xlm-roberta",
        own_class="XLMRobertaFlashConfig",
        config={"position_embedding_type": "rotary", "rotary_emb_base": 20000.0, "dim": 128},
    ),
    "HF_ColBERT": Override(like="bert"),
    "ColBERTModernBertModel": Override(like="modernbert", config={"dim": 128}),
    "GteModel": Override(config={"position_embedding_type": "rope"}),
    "GteNewModel GteNewForSequenceClassification": Override(like="gte"),
    "NomicBertModel": Override(exactly=_NOMIC),
    "LlamaBidirectionalModel LlamaBidirectionalForSequenceClassification": Override(
        config={"pooling": "avg"}
    ),
    "ColPaliForRetrieval": Override(processed_like="paligemma", files=PALIGEMMA_FILES),
    "ColModernVBertForRetrieval ModernVBertModel": Override(like="modernvbert", config=siglip(512, 16)),
    "ColUltraVBertForRetrieval UltraVBertModel": Override(config=siglip(512, 16)),
    "ColQwen3_5": Override(
        like="qwen3_5", config={"embedding_dim": 128, "retrieval_attention_contract": "causal"}
    ),
    "ClefFlashForJointSchema": Override(like="qwen3_5", config=_joint_head(4096)),
    "ClefOmniForJointSchema": Override(config=QWEN3_OMNI | _joint_head(2048)),
    "D3ForSequenceClassification": Override(
        like="qwen3_5",
        config={"decision_config": {"format_version": 1, "codes": ["A", "B"], "token_ids": [32, 33]}},
    ),
    "LlamaNemotronVLModel LlamaNemotronVLForSequenceClassification": Override(
        like="llava",
        config=siglip(512, 16)
        | {"pooling": "avg", "force_image_size": 512, "downsample_ratio": 0.5, "ps_version": "v2"}
        | {"text_config": {"architectures": ["LlamaBidirectionalModel"], "pooling": "avg"}},
    ),
}
