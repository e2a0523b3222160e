"""Routing to experts, and the experts themselves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.inside.gpu.references.registry import NoReference, reference

_SWIGLU, _RELU2, _GEGLU = 3, 6, 8


def _choose(
    into: tuple[Tensor, Tensor],
    scores: Tensor,
    merits: Tensor,
    renormalize: bool,
    factor: float,
    is_padding: Tensor | None,
) -> None:
    weights, experts = into
    chosen = merits.nan_to_num(0).topk(experts.shape[1]).indices
    shares = scores.gather(1, chosen)
    weights.copy_(factor * (shares / shares.sum(1, keepdim=True) if renormalize else shares))
    experts.copy_(chosen)
    if is_padding is not None:
        weights.masked_fill_(is_padding[: len(weights), None], 0)
        experts.masked_fill_(is_padding[: len(weights), None], -1)


def _route(
    score: Callable[[Tensor], Tensor],
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    scores = score(gating_output.float())
    merits = scores if bias is None else scores + bias
    into = topk_weights, topk_indices if topk_indices.is_signed() else topk_indices.view(torch.int32)
    _choose(into, scores, merits, renormalize, routed_scaling_factor, is_padding)
    token_expert_indices.copy_(torch.arange(topk_indices.numel()).view(topk_indices.shape[::-1]).T)


reference("_moe_C::topk_softmax")(functools.partial(_route, lambda logits: logits.softmax(1)))
reference("_moe_C::topk_sigmoid")(functools.partial(_route, torch.sigmoid))


@reference("_moe_C::grouped_topk", ignores="topk")
def route_by_group(
    returned: tuple[Tensor, Tensor],
    scores: Tensor,
    n_group: int,
    topk_group: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int = 0,
    is_padding: Tensor | None = None,
) -> None:
    scores = scores.float().sigmoid() if scoring_func else scores.float()
    groups = (scores + bias).nan_to_num(0).unflatten(1, (n_group, -1))
    best = groups.topk(min(2, groups.shape[2])).values.sum(2).topk(topk_group).indices
    kept = torch.zeros(groups.shape[:2], dtype=torch.bool).scatter(1, best, True)
    merits = groups.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    _choose(returned, scores, merits, renormalize, routed_scaling_factor, is_padding)


def _local(experts: Tensor, expert_map: Tensor | None) -> Tensor:
    """Negative for padding, and for an expert of another rank."""
    experts = experts.long()
    return experts if expert_map is None else expert_map[experts].long().masked_fill(experts < 0, -1)


@reference("_moe_C::moe_align_block_size")
def sort_by_expert(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    maybe_expert_map: Tensor | None = None,
    scatter_idx: Tensor | None = None,
) -> None:
    routes, used = _local(topk_ids.flatten(), maybe_expert_map), 0
    sorted_token_ids.fill_(len(routes))
    experts_ids.fill_(-1)
    for expert in routes[(routes >= 0) & (routes < num_experts)].unique().tolist():
        rows = (routes == expert).nonzero()[:, 0]
        sorted_token_ids[used * block_size :][: len(rows)] = rows
        experts_ids[used : (used := used - -len(rows) // block_size)] = expert
    num_tokens_post_pad.fill_(used * block_size)
    if scatter_idx is not None:
        scatter_idx.view(-1).copy_(torch.arange(len(routes)).masked_fill(routes < 0, -1))


@reference("_moe_C::moe_lora_align_block_size")
def sort_by_adapter_and_expert(
    topk_ids: Tensor,
    token_lora_mapping: Tensor,
    num_experts: int,
    block_size: int,
    max_loras: int,
    max_num_tokens_padded: int,
    max_num_m_blocks: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    adapter_enabled: Tensor,
    lora_ids: Tensor,
    maybe_expert_map: Tensor | None = None,
) -> None:
    routes = _local(topk_ids, maybe_expert_map)
    for slot in lora_ids[: max_loras + 1].tolist():
        if 0 <= slot < max_loras and adapter_enabled[slot]:
            sort_by_expert(
                routes.masked_fill(token_lora_mapping[: len(routes), None] != slot, -1),
                num_experts,
                block_size,
                sorted_token_ids[slot * max_num_tokens_padded :][:max_num_tokens_padded],
                experts_ids[slot * max_num_m_blocks :][:max_num_m_blocks],
                num_tokens_post_pad[slot],
            )


@reference("_moe_C::moe_sum")
def add_up(
    input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    if topk_ids is not None:
        input = input.masked_fill(_local(topk_ids, expert_map)[..., None] < 0, 0)
    output.copy_(input.float().sum(1))


def _activation(
    code: int, stripe: int, alpha: float = 1.0, beta: float = 0.0, limit: float = math.inf
) -> Callable[[Tensor], Tensor]:
    """By FlashInfer's number for it. The first product has stripes of `up` and of `gate` in turn."""

    def gated(inner: Tensor) -> Tensor:
        up, gate = (part.flatten(1) for part in inner.unflatten(1, (-1, 2, stripe)).unbind(2))
        if code == _GEGLU:
            return up * functional.gelu(gate, approximate="tanh")
        gate = gate.clamp(max=limit)
        return (up.clamp(-limit, limit) + beta) * gate * (alpha * gate).sigmoid()

    if code not in (_SWIGLU, _RELU2, _GEGLU):
        raise NoReference(f"activation {int(code)}")
    return (lambda inner: inner.relu().square()) if code == _RELU2 else gated


def _mix(
    rows: Tensor,
    routes: Tensor,
    shares: Tensor,
    first: Tensor,
    second: Tensor,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    if rows.dtype != first.dtype or rows.itemsize == 1:
        raise NoReference("quantized weights")
    total = torch.zeros(len(rows), second.shape[1])
    for expert in routes[(routes >= 0) & (routes < len(first))].unique().tolist():
        tokens, places = (routes == expert).nonzero().T
        inner = activation(rows[tokens].float() @ first[expert].float().T).to(rows.dtype)
        total.index_add_(0, tokens, inner.float() @ second[expert].float().T * shares[tokens, places, None])
    return total


@reference(
    "flashinfer cutlass_fused_moe",
    ignores="output_dtype quant_scales tp_size tp_rank ep_size tune_max_num_tokens enable_pdl",
)
def cutlass_experts(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output: Tensor,
    ep_rank: int = 0,
    activation_type: int = _SWIGLU,
) -> None:
    routes = token_selected_experts - ep_rank * len(fc1_expert_weights)
    activation = _activation(activation_type, fc2_expert_weights.shape[2])
    output.copy_(_mix(input, routes, token_final_scales, fc1_expert_weights, fc2_expert_weights, activation))


@reference(
    "flashinfer cute_dsl_fused_moe_bf16",
    ignores="num_experts top_k num_local_experts use_fused_finalize moe_output enable_pdl",
)
def hopper_experts(
    returned: Tensor,
    x: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    w1_weight: Tensor,
    w2_weight: Tensor,
    local_expert_offset: int = 0,
    activation_type: int = _SWIGLU,
    swiglu_alpha: float = 1.0,
    swiglu_beta: float = 0.0,
    swiglu_limit: float = math.inf,
) -> None:
    activation = _activation(activation_type, 32, swiglu_alpha, swiglu_beta, swiglu_limit)
    routes = token_selected_experts - local_expert_offset
    returned.copy_(_mix(x, routes, token_final_scales, w1_weight, w2_weight, activation))
