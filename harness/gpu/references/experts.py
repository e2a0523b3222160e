"""The products of experts."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.gpu.references.layouts import DENSE, Layout
from vllm_harness.gpu.references.registry import NoReference, reference
from vllm_harness.gpu.references.samples import BF16, FP8, Call, ints, normal, positive, zeros
from vllm_harness.gpu.references.scaled_products import scaled_product

_SWIGLU, _RELU2, _GEGLU = 3, 6, 8
_MOST_SWAPPED = 64  # rows, up to which CUTLASS swaps its operands, and expects the problems' sizes swapped


def _write_sizes(
    first: Tensor, second: Tensor, counts: Tensor, widths: tuple[int, int, int], swapped: bool
) -> None:
    """`widths` are those of the model, of the first product's result, and of the second one's input."""
    for sizes, n, k in ((first, widths[1], widths[0]), (second, widths[0], widths[2])):
        sizes[:, int(swapped)], sizes[:, 1 - swapped], sizes[:, 2] = counts, n, k


def _int32(*shape: int) -> Tensor:
    return zeros(*shape, dtype=torch.int32)


@reference(
    "_C::get_cutlass_moe_mm_data",
    Layout("0.36.0", topk_ids=DENSE),
    lambda: Call(
        ints([[3, 0], [5, 1]]),
        _int32(7),
        _int32(6, 3),
        _int32(6, 3),
        _int32(4),
        _int32(4),
        6,
        128,
        256,
        _int32(7),
        True,
    ),
)
def plan_products(
    topk_ids: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    num_experts: int,
    n: int,
    k: int,
    blockscale_offsets: Tensor | None,
    is_gated: bool = True,
    sorted_expert_ids: Tensor | None = None,
) -> None:
    ids = topk_ids.flatten().long()
    absent = (ids < 0) | (ids >= num_experts)
    ordered, order = ids.masked_fill(absent, num_experts).sort(stable=True)
    counts = ordered.bincount(minlength=num_experts + 1)[:num_experts]
    swapped = blockscale_offsets is None and len(ids) <= _MOST_SWAPPED
    _write_sizes(problem_sizes1, problem_sizes2, counts, (k, n * (1 + is_gated), n), swapped)
    expert_offsets.copy_(functional.pad(counts.cumsum(0), (1, 0)))
    if blockscale_offsets is not None:
        blockscale_offsets.copy_(functional.pad((-(-counts // 128) * 128).cumsum(0), (1, 0)))
    input_permutation[: len(ids)] = (order // topk_ids.shape[1]).masked_fill(absent[order], -1)
    output_permutation[: len(ids)] = order.argsort().masked_fill(absent, len(ids))
    if sorted_expert_ids is not None:
        sorted_expert_ids[: int(counts.sum())] = ordered[: int(counts.sum())]


@reference(
    "_C::get_cutlass_moe_mm_problem_sizes_from_expert_offsets",
    Layout(),
    lambda: Call(ints([0, 3, 8], torch.int64), _int32(2, 3), _int32(2, 3), 128, 256, True),
)
def size_products(
    expert_first_token_offset: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    n: int,
    k: int,
    swap_ab: bool,
) -> None:
    _write_sizes(problem_sizes1, problem_sizes2, expert_first_token_offset.diff(), (k, 2 * n, n), swap_ab)


def _products_sample() -> Call:
    operands = (
        normal(8, 256, dtype=FP8),
        normal(2, 128, 256, dtype=FP8),
        positive(8, 1),
        positive(2, 128, scale=0.1),
    )
    plan = ints([0, 3], torch.int64), ints([[128, 3, 256], [128, 5, 256]])
    return Call(
        zeros(8, 128),
        *operands,
        *plan,
        *(ints([size] * 2, torch.int64) for size in (256, 256, 128)),
        True,
        True,
    )


@reference("_C::cutlass_moe_mm", Layout(follows="b_tensors"), _products_sample)
def products_by_expert(
    out_tensors: Tensor,
    a_tensors: Tensor,
    b_tensors: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    expert_offsets: Tensor,
    problem_sizes: Tensor,
    a_strides: Tensor,
    b_strides: Tensor,
    c_strides: Tensor,
    per_act_token: bool,
    per_out_ch: bool,
) -> None:
    """The kernel reads each expert's weight as [output, input], whatever the tensor's shape says."""
    n, k, swapped = out_tensors.shape[1], a_tensors.shape[1], len(a_tensors) <= _MOST_SWAPPED
    told = (
        (problem_sizes[:, 1 - swapped], n),
        (problem_sizes[:, 2], k),
        (a_strides, k),
        (b_strides, k),
        (c_strides, n),
    )
    if any((given != own).any() for given, own in told):
        raise NoReference("sizes or strides that are not its tensors'")
    weights = b_tensors.as_strided((len(b_tensors), n, k), (n * k, k, 1))
    for expert, count in enumerate(problem_sizes[:, int(swapped)].tolist()):
        if count:
            rows = slice(start := int(expert_offsets[expert]), start + count)
            left = a_scales.view(-1)[rows if per_act_token else slice(1)]
            right = b_scales.view(-1, n if per_out_ch else 1)[expert]
            scaled_product(out_tensors[rows], a_tensors[rows], weights[expert].T, left, right, None)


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


def _experts_sample() -> tuple[Tensor, ...]:
    weights = normal(4, 256, 128, scale=0.1), normal(4, 128, 128, scale=0.1)
    return normal(3, 128), ints([[3, 0], [2, 1], [1, 3]]), positive(3, 2), *weights


@reference(
    "flashinfer.fused_moe:cutlass_fused_moe",
    Layout(),
    lambda: Call(*_experts_sample(), BF16, None, output=zeros(3, 128)),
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
    "flashinfer:cute_dsl_fused_moe_bf16",
    Layout(),
    lambda: Call(*_experts_sample(), num_experts=4, top_k=2),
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
