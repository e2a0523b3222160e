"""What a config class cannot tell: the keys that only checkpoints set, and classes that they bring along."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.engine.profiles import Config


@dataclass(frozen=True)
class Override:
    like: str = ""  # the model type whose config class to start from
    config: Config = field(default_factory=dict)  # changes, before the config is made small
    exactly: Config = field(default_factory=dict)  # and after
    options: Options = field(default_factory=dict)
    like_a_checkpoint: bool = False  # in all that bears on its failure, which is then a finding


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
    "scale_emb": 12,
    "scale_depth": 1.4,
    "dim_model_base": 256,
}

OVERRIDES: dict[str, Override] = {}
