"""The operators under test, with the sizes and switches that each takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class OperatorSpec:
    name: str
    where: str  # "file:function", as findings give it
    work: Literal["lora", "experts", "prefill", "update"]
    sizes: Mapping[str, tuple[int, ...]]  # the values that are drawn; the first is the default
    switches: tuple[str, ...]


_LORA = "vllm/lora/ops/triton_ops"
_MAMBA = "vllm/model_executor/layers/mamba/ops"
_DELTA = "vllm/third_party/flash_linear_attention/ops"

_ADAPTERS = {
    "width": (64, 328, 1024, 4104),
    "rank": (16, 8, 64, 1, 320),
    "slices": (1, 3, 2),
    "adapters": (1, 4, 2),
}
_TAPS = {"width": (64, 328, 512), "taps": (4, 3, 2)}
_SCAN = {
    "groups": (1, 2, 3),
    "group": (1, 3, 4),
    "head_size": (64, 80, 32, 128),
    "state_size": (64, 96, 128, 16),
}
_HEADS = {
    "groups": (1, 2, 3),
    "group": (1, 2, 3),
    "head_size": (64, 128, 96, 32),
    "state_size": (64, 128, 96, 256),
}
_DRAFTS = {"drafts": (0, 3, 1, 6)}
_STATES = ("float16", "token_strides", "padded_states", "far")

_ALL = (
    OperatorSpec(
        "lora_shrink",
        f"{_LORA}/lora_shrink_op.py:_lora_shrink",
        "lora",
        _ADAPTERS,
        ("float16", "counted_adapters", "far"),
    ),
    OperatorSpec(
        "lora_expand",
        f"{_LORA}/lora_expand_op.py:_lora_expand",
        "lora",
        _ADAPTERS,
        ("float16", "counted_adapters", "far", "adds", "unequal_slices", "offset"),
    ),
    OperatorSpec(
        "fused_moe",
        "vllm/model_executor/layers/fused_moe/fused_moe.py:fused_experts",
        "experts",
        {"width": (64, 200, 256), "inner": (64, 88, 192), "experts": (4, 7, 32), "top_k": (1, 3, 2, 4)},
        ("float16", "bias", "expert_map", "far", "crowded"),
    ),
    OperatorSpec(
        "conv_prefill",
        f"{_MAMBA}/causal_conv1d.py:causal_conv1d_fn",
        "prefill",
        _TAPS,
        (*_STATES, "bias", "linear"),
    ),
    OperatorSpec(
        "conv_update",
        f"{_MAMBA}/causal_conv1d.py:causal_conv1d_update",
        "update",
        _TAPS | _DRAFTS,
        (*_STATES, "bias", "linear", "padding"),
    ),
    OperatorSpec(
        "mamba_prefill",
        f"{_MAMBA}/ssd_combined.py:mamba_chunk_scan_combined_varlen",
        "prefill",
        _SCAN | {"chunk": (64, 128, 256)},
        (*_STATES, "float32_states", "in_place"),
    ),
    OperatorSpec(
        "mamba_update",
        f"{_MAMBA}/mamba_ssm.py:selective_state_update",
        "update",
        _SCAN | _DRAFTS,
        (*_STATES, "float32_states", "padding"),
    ),
    OperatorSpec(
        "delta_prefill",
        f"{_DELTA}/chunk.py:chunk_gated_delta_rule",
        "prefill",
        _HEADS,
        ("float16", "float32_states"),
    ),
    OperatorSpec(
        "delta_update",
        f"{_DELTA}/fused_sigmoid_gating.py:fused_sigmoid_gating_delta_rule_update",
        "update",
        _HEADS | _DRAFTS,
        (*_STATES, "float32_states", "padding"),
    ),
    OperatorSpec(
        "delta_decode",
        f"{_DELTA}/fused_recurrent.py:fused_recurrent_gated_delta_rule_packed_decode",
        "update",
        _HEADS,
        (*_STATES, "float32_states", "padding"),
    ),
)

OPERATORS = {spec.name: spec for spec in _ALL}
