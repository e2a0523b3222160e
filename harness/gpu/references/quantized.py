"""Rounding to fp8 and int8, alone or after a norm or an activation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.gpu.references.activations import gated
from vllm_harness.gpu.references.layouts import DENSE, ROWS, Layout
from vllm_harness.gpu.references.norms import normed
from vllm_harness.gpu.references.registry import reference
from vllm_harness.gpu.references.samples import FP8, Call, ints, normal, positive, zeros

_BY_ROWS = Layout("0.36.0", follows="scale", input=ROWS, result=ROWS)
_NORMED_ROWS = Layout("0.36.0", input=ROWS)


def _largest(kind: torch.dtype) -> float:
    return float((torch.finfo if kind.is_floating_point else torch.iinfo)(kind).max)


def narrowed(values: Tensor, kind: torch.dtype) -> Tensor:
    """Round to nearest and saturate, as a GPU's conversion does."""
    if not kind.is_floating_point:
        return values.round().nan_to_num(0).clamp(torch.iinfo(kind).min, torch.iinfo(kind).max).to(kind)
    return values.clamp(-_largest(kind), _largest(kind)).to(kind)


def spread(scale: Tensor, rows: int, columns: int) -> Tensor:
    """Broadcast a scale that is one for the tensor, or one for each row, column or block."""
    if scale.numel() == 1:
        return scale.view(1, 1)
    for axis, size in enumerate((rows, columns)):
        if 1 < (count := scale.shape[axis]) < size:
            block = 1 << (-(-size // count) - 1).bit_length() if size % count else size // count
            scale = scale.repeat_interleave(block, axis)
    return scale[:rows, :columns]


def _peak(values: Tensor) -> Tensor:
    """Return the largest magnitude in each row. A GPU's maximum passes over NaN."""
    return values.abs().nan_to_num(0).amax(-1, keepdim=True)


def _least_scale(kind: torch.dtype) -> float:
    return 1 / (512 * _largest(kind)) if kind.is_floating_point else float(torch.finfo(torch.float32).eps)


def _scale_for(values: Tensor, kind: torch.dtype, ceiling: Tensor | None = None) -> Tensor:
    peak = _peak(values) if ceiling is None else _peak(values).minimum(ceiling)
    return (peak / _largest(kind)).clamp(min=_least_scale(kind))


def _sample(*more: Any, kind: torch.dtype = FP8, width: int = 256) -> Call:
    return Call(zeros(4, 256, dtype=kind), normal(4, width), *more)


def _scales(*shape: int) -> Tensor:
    return zeros(*shape, dtype=torch.float32)


@reference("_C::static_scaled_fp8_quant", _BY_ROWS, lambda: _sample(positive(1, scale=0.01)))
def quantize(result: Tensor, input: Tensor, scale: Tensor, group_shape: list[int] | None = None) -> None:
    rows = input.float().flatten(0, -2) if input.dim() > 1 else input.float()[None]
    if scale.dim() == 1 and group_shape:
        scale = scale[None] if group_shape[0] in (-1, len(rows)) else scale[:, None]
    rounded = narrowed(rows / spread(scale, *rows.shape), result.dtype)
    result[: len(input)] = rounded.view(len(input), *result.shape[1:])


@reference("_C::dynamic_scaled_fp8_quant", _BY_ROWS, lambda: _sample(_scales(1)))
def quantize_by_tensor(result: Tensor, input: Tensor, scale: Tensor) -> None:
    quantize(result, input, scale.fill_(_scale_for(input.float(), result.dtype).max()))


@reference("_C::dynamic_per_token_scaled_fp8_quant", _BY_ROWS, lambda: _sample(_scales(4, 1), None))
def quantize_by_token(result: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None) -> None:
    scales = _scale_for(input.float(), result.dtype, scale_ub).view(-1, 1)
    scale.view(-1, 1)[: len(scales)] = scales
    quantize(result, input, scales)


def _by_group(kind: torch.dtype, *more: Any) -> Callable[[], Call]:
    return lambda: Call(normal(4, 256), zeros(4, 256, dtype=kind), _scales(4, 2), 128, 1e-10, *more)


@reference(
    "_C::per_token_group_fp8_quant",
    Layout(follows="output_s"),
    _by_group(FP8, -448.0, 448.0, False, False, False),
    ignores="fp8_min dummy_is_scale_transposed dummy_is_tma_aligned",
)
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
    scales = _peak(groups)[..., 0].clamp(min=eps) / fp8_max
    output_s.copy_(scales.log2().ceil().exp2() if scale_ue8m0 else scales)
    output_q.copy_(narrowed(groups / output_s[..., None], output_q.dtype).flatten(-2))


@reference("_C::per_token_group_quant_int8", Layout(follows="output_s"), _by_group(torch.int8, -128.0, 127.0))
def to_int8_by_group(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    int8_min: float,
    int8_max: float,
) -> None:
    """This kernel cuts the fraction off, where the others round."""
    groups = input.float().unflatten(-1, (-1, group_size))
    output_s.copy_(_peak(groups)[..., 0].clamp(min=eps) / int8_max)
    output_q.copy_((groups / output_s[..., None]).clamp(int8_min, int8_max).flatten(-2))


@reference(
    "_C::static_scaled_int8_quant",
    Layout(),
    lambda: _sample(positive(1, scale=0.02), ints([3]), kind=torch.int8),
)
def to_int8(result: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None) -> None:
    steps = (input.float().view(-1, input.shape[-1]) / scale.view(-1, 1)).round()
    result.copy_(narrowed(steps if azp is None else steps + azp.view(-1, 1), torch.int8).view(result.shape))


@reference("_C::dynamic_scaled_int8_quant", Layout(), lambda: _sample(_scales(4, 1), None, kind=torch.int8))
def to_int8_by_token(result: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None) -> None:
    rows, scale = input.float().view(-1, input.shape[-1]), scale.view(-1)
    if azp is None:
        scale.copy_(_peak(rows)[:, 0] / 127)
    else:
        low, high = rows.aminmax(dim=1)
        azp.view(-1).copy_((-128 - low / scale.copy_((high - low) / 255)).round())
    to_int8(result, input, scale, azp)


def _normed(input: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """The fused kernels round the unit vector, and then its product with the weight."""
    rows = input if residual is None else input.float() + residual
    if residual is not None:
        residual.copy_(rows)
    return normed(rows, None, epsilon).to(input.dtype) * weight


@reference("_C::rms_norm_static_fp8_quant", _NORMED_ROWS, lambda: _sample(normal(256), positive(1), 1e-6))
@reference(
    "_C::fused_add_rms_norm_static_fp8_quant",
    _NORMED_ROWS,
    lambda: _sample(normal(4, 256), normal(256), positive(1), 1e-6),
)
def norm_and_quantize(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    residual: Tensor | None = None,
) -> None:
    rows = normed(input if residual is None else residual.add_(input), weight, epsilon)
    quantize(result, rows.to(input.dtype), scale)


@reference(
    "_C::rms_norm_dynamic_per_token_quant",
    Layout(follows="input"),
    lambda: _sample(normal(256), _scales(4, 1), 1e-6, None, normal(4, 256)),
)
def norm_and_quantize_by_token(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
) -> None:
    quantize_by_token(result, _normed(input, residual, weight, epsilon), scale, scale_ub)


@reference(
    "_C::rms_norm_per_block_quant",
    Layout(follows="input scale"),
    lambda: _sample(normal(256), _scales(4, 2), 1e-6, None, None, 128, False),
    ignores="is_scale_transposed",  # the scales' strides say the same
)
def norm_and_quantize_by_group(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
    group_size: int,
) -> None:
    groups = _normed(input, residual, weight, epsilon).float().unflatten(-1, (-1, group_size))
    scale.copy_((scales := _scale_for(groups, result.dtype, scale_ub)).view(scale.shape))
    result.copy_(narrowed(groups / scales, result.dtype).view(result.shape))


@reference(
    "_C::silu_and_mul_quant",
    Layout("0.36.0", input=DENSE, result=DENSE),
    lambda: _sample(positive(1, scale=0.02), width=512),
)
def activate_and_quantize(result: Tensor, input: Tensor, scale: Tensor) -> None:
    quantize(result, gated(functional.silu, input), scale)


def _scales_by_flag(scales: Tensor, call: Any) -> list[int]:
    return [1, len(scales)] if call["is_scale_transposed"] else [scales.shape[1], 1]


@reference(
    "_C::silu_and_mul_per_block_quant",
    Layout("0.36.0", scales=_scales_by_flag),
    lambda: _sample(_scales(4, 2), 128, width=512),
    ignores="is_scale_transposed",
)
def activate_and_quantize_by_group(
    out: Tensor, input: Tensor, scales: Tensor, group_size: int, scale_ub: Tensor | None
) -> None:
    groups = gated(functional.silu, input.float()).unflatten(-1, (-1, group_size))
    steps = _peak(groups) / _largest(out.dtype)
    steps = (steps if scale_ub is None else steps.minimum(scale_ub)).clamp(min=_least_scale(out.dtype))
    scales.copy_(steps.view(scales.shape))
    out.copy_(narrowed(groups / steps, out.dtype).view(out.shape))
