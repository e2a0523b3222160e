"""Rounding to 8 bits, and products of what was so rounded."""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_harness.inside.gpu.references.layers import normed
from vllm_harness.inside.gpu.references.registry import reference


def narrowed(values: Tensor, kind: torch.dtype) -> Tensor:
    """Saturating, as a GPU's conversion is."""
    return values.clamp(-torch.finfo(kind).max, torch.finfo(kind).max).to(kind)


def _spread(scale: Tensor, rows: int, columns: int) -> Tensor:
    """One scale for the tensor, or for each row, column or block."""
    if scale.numel() == 1:
        return scale.view(1, 1)
    for axis, size in enumerate((rows, columns)):
        if 1 < (count := scale.shape[axis]) < size:
            block = 1 << (-(-size // count) - 1).bit_length() if size % count else size // count
            scale = scale.repeat_interleave(block, axis)
    return scale[:rows, :columns]


def _scale_for(values: Tensor, kind: torch.dtype, ceiling: Tensor | None = None) -> Tensor:
    """Of each row. A GPU's maximum passes over NaN."""
    largest, top = values.abs().nan_to_num(0).amax(-1, keepdim=True), torch.finfo(kind).max
    return ((largest if ceiling is None else largest.minimum(ceiling)) / top).clamp(min=1 / (512 * top))


@reference("_C::static_scaled_fp8_quant")
def quantize(result: Tensor, input: Tensor, scale: Tensor, group_shape: list[int] | None = None) -> None:
    rows = input.float().flatten(0, -2) if input.dim() > 1 else input.float()[None]
    if scale.dim() == 1 and group_shape:
        scale = scale[None] if group_shape[0] in (-1, len(rows)) else scale[:, None]
    rounded = narrowed(rows / _spread(scale, *rows.shape), result.dtype)
    result[: len(input)] = rounded.view(len(input), *result.shape[1:])


@reference("_C::dynamic_scaled_fp8_quant")
def quantize_by_tensor(result: Tensor, input: Tensor, scale: Tensor) -> None:
    quantize(result, input, scale.fill_(_scale_for(input.float(), result.dtype).max()))


@reference("_C::dynamic_per_token_scaled_fp8_quant")
def quantize_by_token(result: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None) -> None:
    scales = _scale_for(input.float(), result.dtype, scale_ub).view(-1, 1)
    scale.view(-1, 1)[: len(scales)] = scales
    quantize(result, input, scales)


@reference("_C::per_token_group_fp8_quant", ignores="fp8_min dummy_is_scale_transposed dummy_is_tma_aligned")
def quantize_by_group(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    fp8_max: float,
    scale_ue8m0: bool,
) -> None:
    groups = input.float().unflatten(-1, (-1, group_size))
    scales = groups.abs().nan_to_num(0).amax(-1).clamp(min=eps) / fp8_max
    output_s.copy_(scales.log2().ceil().exp2() if scale_ue8m0 else scales)
    output_q.copy_(narrowed(groups / output_s[..., None], output_q.dtype).flatten(-2))


@reference("_C::rms_norm_static_fp8_quant", "_C::fused_add_rms_norm_static_fp8_quant")
def norm_and_quantize(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    residual: Tensor | None = None,
) -> None:
    quantize(result, normed(input if residual is None else residual.add_(input), weight, epsilon), scale)


@reference("_C::rms_norm_dynamic_per_token_quant")
def norm_and_quantize_by_token(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
) -> None:
    rows = normed(input if residual is None else residual.add_(input), weight, epsilon)
    quantize_by_token(result, rows, scale, scale_ub)


@reference("_C::silu_and_mul_quant")
def activate_and_quantize(result: Tensor, input: Tensor, scale: Tensor) -> None:
    gate, up = input.float().chunk(2, -1)
    quantize(result, torch.nn.functional.silu(gate) * up, scale)


@reference("_C::cutlass_scaled_mm")
def scaled_product(
    out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None
) -> None:
    a_scales = a_scales if a_scales.dim() == 2 else a_scales.view(-1, 1)
    b_scales = b_scales if b_scales.dim() == 2 and b_scales.numel() != b.shape[1] else b_scales.view(1, -1)
    product = (a.float() * _spread(a_scales, *a.shape)) @ (b.float() * _spread(b_scales, *b.shape))
    out.copy_(product if bias is None else product + bias)


def torch_scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None = None,
    *_: object,
    **named: Tensor,
) -> Tensor:
    out = named["out"] if "out" in named else torch.empty(len(a), b.shape[1])
    scaled_product(out, a, b, a_scales, b_scales, bias)
    return out
