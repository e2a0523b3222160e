"""Marlin and Machete: products with weights of 4 or 8 bits that are packed into words."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_harness.gpu.references.layouts import Layout
from vllm_harness.gpu.references.nvfp4 import FP4_VALUES
from vllm_harness.gpu.references.registry import NoReference, first, reference, within
from vllm_harness.gpu.references.samples import BF16, FP8, Call, bits, ints, normal, positive, zeros

_UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50  # vLLM's number for GPTQ's type
# Where each of the values in a word comes from, by their width in bits. AWQ and Marlin both do this.
INTERLEAVED = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}
# Likewise for the columns of scales: of groups, of whole columns, and then of those in 8 bits.
_GROUP_COLUMNS = [place // 8 + 8 * (place % 8) for place in range(64)]
_WHOLE_COLUMNS = [2 * (place // 8) + 8 * (place % 8 // 2) + place % 2 for place in range(32)]
_NARROW_COLUMNS = [0, 2, 1, 3]


class _Type(NamedTuple):
    """One of vLLM's scalar types."""

    bits: int
    exponent: int
    bias: int

    @classmethod
    def of(cls, number: int) -> _Type:
        exponent, mantissa, signed = number & 255, number >> 8 & 255, number >> 16 & 1
        if signed and not exponent:
            raise NoReference("signed integers")
        return cls(exponent + mantissa + signed, exponent, number >> 17 & 0xFFFFFFFF)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Return the values in each row of words, the lowest bits first."""
    return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32) & (1 << bits) - 1).flatten(-2)


def packed(values: Tensor, bits: int) -> Tensor:
    shifted = values.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(-1).to(torch.int32)


def _restored(values: Tensor, order: Sequence[int]) -> Tensor:
    """Undo a shuffle that took, for each place in a run of values, the one that `order` names."""
    return values.reshape(-1, len(order))[:, torch.tensor(order).argsort()].view(values.shape)


@functools.cache
def _tile_order(bits: int) -> list[int]:
    """Marlin stores a tile of 16 rows and 64 columns in the order in which a warp's 32 lanes use it."""
    order, word = [], INTERLEAVED[bits]
    for place in range(1024):
        lane, part = place // 32, place % 32 // 8
        item = place % 8 - place % len(word) + word[place % len(word)]
        row = 2 * (lane % 4) + item % 2 + 8 * (item // 2 % 2)
        order.append(64 * row + lane // 4 + 8 * (item // 4) + 16 * part)
    return order


def _tiled(codes: Tensor, bits: int) -> Tensor:
    tiles = codes.reshape(len(codes) // 16, 16, -1, 64).transpose(1, 2).flatten(2)
    return packed(tiles[..., _tile_order(bits)].flatten(1), bits)


def _untiled(words: Tensor, bits: int) -> Tensor:
    tiles = _restored(unpacked(words, bits), _tile_order(bits)).view(len(words), -1, 16, 64)
    return tiles.transpose(1, 2).reshape(16 * len(words), -1)


@reference(
    "_C::gptq_marlin_repack", Layout(), lambda: Call(bits(16, 128), 128, 128, 4), ignores="size_k size_n"
)
def repack_gptq(returned: Tensor, b_q_weight: Tensor, num_bits: int) -> None:
    returned.copy_(_tiled(unpacked(b_q_weight.T, num_bits).T, num_bits))


@reference(
    "_C::awq_marlin_repack", Layout(), lambda: Call(bits(128, 16), 128, 128, 4), ignores="size_k size_n"
)
def repack_awq(returned: Tensor, b_q_weight: Tensor, num_bits: int) -> None:
    returned.copy_(_tiled(_awq_codes(b_q_weight, num_bits), num_bits))


def _awq_codes(words: Tensor, bits: int = 4) -> Tensor:
    return _restored(unpacked(words, bits), INTERLEAVED[bits])


def _by_group(values: Tensor, rows: int) -> Tensor:
    return values.repeat_interleave(rows // len(values), 0)


def _awq_weights() -> tuple[Tensor, ...]:
    return bits(256, 16), positive(2, 128, dtype=torch.float16, scale=0.02), bits(2, 16)


@reference(
    "_C::awq_dequantize", Layout(), lambda: Call(*_awq_weights(), 0, 0, 0), ignores="split_k_iters thx thy"
)
def dequantize_awq(returned: Tensor, _kernel: Tensor, _scaling_factors: Tensor, _zeros: Tensor) -> None:
    steps = _awq_codes(_kernel) - _by_group(_awq_codes(_zeros), len(_kernel))
    returned.copy_(steps * _by_group(_scaling_factors, len(_kernel)))


@reference(
    "_C::awq_gemm",
    Layout(),
    lambda: Call(normal(4, 256, dtype=torch.float16), *_awq_weights(), 8),
    ignores="split_k_iters",
)
def awq_product(
    returned: Tensor, _in_feats: Tensor, _kernel: Tensor, _scaling_factors: Tensor, _zeros: Tensor
) -> None:
    dequantize_awq(weight := torch.empty(len(_kernel), returned.shape[1]), _kernel, _scaling_factors, _zeros)
    returned.copy_(_in_feats.float() @ weight)


def _marlin_weight(
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    overall: Tensor | None,
    kind: _Type,
    dtype: torch.dtype,
) -> Tensor:
    """Return the weight in float32, as [input, output].

    The kernel moves a narrow float's bits into a wide one without adjusting the exponent, and expects the
    scales to make up for that.
    """
    codes, wide_exponent = _untiled(words, kind.bits), 8 if dtype == BF16 else 5
    lost = 2.0 ** (2 ** (kind.exponent - 1) - 2 ** (wide_exponent - 1))
    if scales.itemsize > 1:
        steps = scales.float() * (lost if kind.exponent else 1)
    elif overall is None:  # powers of two
        steps = _restored((scales.view(torch.uint8).float() - 127).exp2(), _NARROW_COLUMNS)
    else:  # the exponent of a float16, and three bits of its fraction
        halves = (scales.view(torch.uint8).short() << 7).view(torch.float16)
        steps = _restored(halves.float(), _NARROW_COLUMNS) * (overall * lost)
    steps = _restored(steps, _GROUP_COLUMNS if len(steps) > 1 else _WHOLE_COLUMNS)
    if kind.exponent:
        values = FP4_VALUES[codes] if kind.bits == 4 else codes.byte().view(FP8).float()
    elif zeros is not None and zeros.numel():
        values = codes - _by_group(_restored(_awq_codes(zeros, kind.bits), _GROUP_COLUMNS), len(codes))
    else:
        values = codes - kind.bias
    return values * _by_group(steps, len(codes))


def _marlin_bias(bias: Tensor | None) -> Tensor | int:
    return 0 if bias is None else _restored(bias, _WHOLE_COLUMNS)


def _marlin_sample(*experts: int) -> dict[str, Any]:
    return {
        "a": normal(4, 256),
        "c_or_none": None,
        "b_q_weight": bits(*experts, 16, 256),
        "b_bias_or_none": normal(*experts, 128),
        "b_scales": positive(*experts, 2, 128, dtype=BF16, scale=0.02),
        "global_scale": None,
        "b_zeros_or_none": None,
        "workspace": zeros(1024, dtype=torch.int32),
        "b_type_id": _UINT4B8,
        "size_m": 4,
        "size_n": 128,
        "size_k": 256,
        "use_atomic_add": False,
        "use_fp32_reduce": True,
        "is_zp_float": False,
    }


_ONLY_FOR_SPEED = "c_or_none workspace size_m size_n size_k use_atomic_add use_fp32_reduce is_k_full"


@reference(
    "_C::marlin_gemm",
    Layout(follows="a"),
    lambda: Call(**_marlin_sample()),
    ignores=_ONLY_FOR_SPEED,
    compared=first(1),
)
def marlin(
    returned: Tensor,
    a: Tensor,
    b_q_weight: Tensor,
    b_bias_or_none: Tensor | None,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros_or_none: Tensor | None,
    b_type_id: int,
) -> None:
    weight = _marlin_weight(b_q_weight, b_scales, b_zeros_or_none, global_scale, _Type.of(b_type_id), a.dtype)
    returned.copy_(a.float() @ weight + _marlin_bias(b_bias_or_none))


def _marlin_experts_sample() -> Call:
    routes = ints([0, 3, 4, 7, *[8] * 12, 1, 2, 5, 6, *[8] * 12])
    return Call(
        **_marlin_sample(2),
        sorted_token_ids=routes,
        expert_ids=ints([1, 0]),
        num_tokens_past_padded=ints([32]),
        topk_weights=positive(4, 2),
        moe_block_size=16,
        top_k=2,
        mul_topk_weights=True,
        **dict.fromkeys(("thread_k", "thread_n", "blocks_per_sm"), -1),
    )


@reference(
    "_moe_C::moe_wna16_marlin_gemm",
    Layout(),
    _marlin_experts_sample,
    ignores=f"{_ONLY_FOR_SPEED} thread_k thread_n blocks_per_sm",
    compared=first(1),
)
def marlin_experts(
    returned: Tensor,
    a: Tensor,
    b_q_weight: Tensor,
    b_bias_or_none: Tensor | None,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros_or_none: Tensor | None,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_past_padded: Tensor,
    topk_weights: Tensor,
    moe_block_size: int,
    top_k: int,
    mul_topk_weights: bool,
    b_type_id: int,
) -> None:
    blocks = int(num_tokens_past_padded) // moe_block_size
    routes, experts = (
        sorted_token_ids[: blocks * moe_block_size].view(-1, moe_block_size),
        expert_ids[:blocks],
    )
    for expert in within(experts[experts != -1].unique(), len(b_q_weight), "b_q_weight", "load").tolist():
        own = routes[experts == expert].flatten().long()
        own = own[own < len(a) * top_k]
        zero_points, overall, bias = (
            item[expert] if item is not None and item.numel() else None
            for item in (b_zeros_or_none, global_scale, b_bias_or_none)
        )
        weight = _marlin_weight(
            b_q_weight[expert], b_scales[expert], zero_points, overall, _Type.of(b_type_id), a.dtype
        )
        rows = a[own // top_k].float() @ weight + _marlin_bias(bias)
        returned[own] = (rows * topk_weights.view(-1, 1)[own] if mul_topk_weights else rows).to(
            returned.dtype
        )


def _prepack_sample() -> Call:
    return Call(bits(128, 32).T, BF16, _UINT4B8, BF16)


@reference(
    "_C::machete_prepack_B",
    Layout(follows="B"),
    _prepack_sample,
    ignores="a_type b_type group_scales_type",
    compared=first(0),  # the sample of `machete_mm` goes through it
)
def prepack(returned: Tensor, B: Tensor) -> None:
    """Only Machete's own kernel reads the result, so ours keeps the order that it was given."""
    returned.copy_(B)


def _machete_sample() -> Call:
    weight = torch.ops._C.machete_prepack_B(*_prepack_sample().args)
    scales = positive(2, 128, dtype=BF16, scale=0.02)
    return Call(normal(4, 256), weight, _UINT4B8, None, scales, None, 128, None, None, None)


@reference(
    "_C::machete_mm",
    Layout(follows="A B"),
    _machete_sample,
    ignores="out_type group_size schedule",
    compared=first(1),
)
def machete(
    returned: Tensor,
    A: Tensor,
    B: Tensor,
    b_type: int,
    group_scales: Tensor | None,
    group_zeros: Tensor | None,
    channel_scales: Tensor | None,
    token_scales: Tensor | None,
) -> None:
    """Its zero points are added after the scales."""
    kind = _Type.of(b_type)
    weight = unpacked(B.T, kind.bits).T - kind.bias
    if group_scales is not None:
        weight = weight.to(group_scales.dtype) * _by_group(group_scales, len(weight))
    if group_zeros is not None:
        weight = weight + _by_group(group_zeros, len(weight))
    product = A.float() @ weight.to(A.dtype).float()
    product = product if channel_scales is None else product * channel_scales.view(1, -1)
    returned.copy_(product if token_scales is None else product * token_scales.view(-1, 1))
