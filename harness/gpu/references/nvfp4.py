"""NVFP4: two 4-bit floats in a byte, with an fp8 scale for each 16 of them, and one scale for all."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.gpu.references.activations import gated
from vllm_harness.gpu.references.layouts import DENSE, Layout
from vllm_harness.gpu.references.quantized import narrowed
from vllm_harness.gpu.references.registry import NoReference, reference, within
from vllm_harness.gpu.references.samples import FP8, Call, bits, ints, normal, positive, zeros

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device="cpu")
FP4_VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
_BLOCK = 16
_DENSE_ROWS = Layout("0.36.0", input=DENSE)


def _swizzled(rows: int, blocks: int) -> Tensor:
    """Return where each scale lies. Tensor cores read them in tiles of 128 rows and 4 columns."""
    row, column = torch.arange(rows)[:, None], torch.arange(blocks)
    tile = row // 128 * -(-blocks // 4) + column // 4
    return 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4


def _bytes_of(scales: Tensor) -> Tensor:
    return scales.view(torch.uint8).view(-1)


def _quantize(
    rows: Tensor, overall: Tensor, output: Tensor, scales: Tensor, *, swizzled: bool = True
) -> None:
    """`scales` are bytes. Where `output` is wider than the rows, they are padded with zeros."""
    blocks = functional.pad(rows.float(), (0, 2 * output.shape[1] - rows.shape[1])).unflatten(1, (-1, _BLOCK))
    steps = narrowed(overall * (blocks.abs().amax(2) / 6), FP8)
    values = (blocks * (overall / steps.float()).nan_to_num(0, 0)[..., None]).flatten(1)
    middles = (_MAGNITUDES[1:] + _MAGNITUDES[:-1]) / 2
    below, above = (torch.bucketize(values.abs(), middles, right=side) for side in (False, True))
    codes = torch.where(below % 2 == 0, below, above) + 8 * values.signbit()  # a tie goes to the even code
    output.view(torch.uint8).copy_(codes[:, ::2] | codes[:, 1::2] << 4)
    places = _swizzled(*steps.shape) if swizzled else torch.arange(steps.numel()).view(steps.shape)
    scales[within(places, len(scales), "output_scale", "store")] = steps.view(torch.uint8)


def _dequantized(pairs: Tensor, scales: Tensor) -> Tensor:
    pairs = pairs.view(torch.uint8).long()
    values = FP4_VALUES[torch.stack([pairs & 15, pairs >> 4], 2)].view(len(pairs), -1, _BLOCK)
    steps = scales[within(_swizzled(*values.shape[:2]), len(scales), "block_scale", "load")]
    return (values * steps.view(FP8).float()[..., None]).flatten(1)


def _outputs() -> tuple[Tensor, Tensor]:
    return zeros(128, 64, dtype=torch.uint8), zeros(128, 2, dtype=torch.int32)


@reference(
    "_C::scaled_fp4_quant.out",
    _DENSE_ROWS,
    lambda: Call(
        normal(128, 128),
        positive(1, scale=90),
        True,
        **dict(zip(("output", "output_scale"), _outputs(), strict=True)),
    ),
)
def quantize_into(
    input: Tensor, input_scale: Tensor, is_sf_swizzled_layout: bool, output: Tensor, output_scale: Tensor
) -> None:
    _quantize(input, input_scale, output, _bytes_of(output_scale).zero_(), swizzled=is_sf_swizzled_layout)


@reference("_C::scaled_fp4_quant", _DENSE_ROWS, lambda: Call(normal(128, 128), positive(1, scale=90), True))
def quantize(returned: list[Tensor], input: Tensor, input_scale: Tensor, is_sf_swizzled_layout: bool) -> None:
    quantize_into(input, input_scale, is_sf_swizzled_layout, *returned)


@reference(
    "_C::silu_and_mul_nvfp4_quant",
    _DENSE_ROWS,
    lambda: Call(*_outputs(), normal(128, 256), positive(1, scale=90)),
)
def activate_and_quantize(
    result: Tensor, result_block_scale: Tensor, input: Tensor, input_global_scale: Tensor
) -> None:
    quantize_into(gated(functional.silu, input), input_global_scale, True, result, result_block_scale)


def _experts_sample(width: int) -> Callable[[], Call]:
    def outputs() -> list[Tensor]:
        return [zeros(8, 64, dtype=torch.uint8), zeros(256, 2, dtype=torch.int32)]

    return lambda: Call(
        *outputs(), normal(8, width), positive(2, scale=90), ints([0, 3, 8]), ints([0, 128, 256])
    )


def _quantize_by_expert(
    activation: Callable[[Tensor], Tensor],
    output: Tensor,
    output_scale: Tensor,
    input: Tensor,
    input_global_scale: Tensor,
    input_offset_by_experts: Tensor,
    output_scale_offset_by_experts: Tensor,
) -> None:
    for expert, (start, end) in enumerate(itertools.pairwise(input_offset_by_experts.tolist())):
        if end > start:
            scales = _bytes_of(output_scale[int(output_scale_offset_by_experts[expert]) :])
            _quantize(activation(input[start:end]), input_global_scale[expert], output[start:end], scales)


reference("_C::scaled_fp4_experts_quant", Layout(), _experts_sample(128))(
    functools.partial(_quantize_by_expert, lambda rows: rows)
)
reference("_C::silu_and_mul_scaled_fp4_experts_quant", Layout(), _experts_sample(256))(
    functools.partial(_quantize_by_expert, functools.partial(gated, functional.silu))
)


def _operand(*shape: int) -> tuple[Tensor, Tensor]:
    """Return rows of 128 values, and their scales."""
    return bits(*shape, 64, dtype=torch.uint8), positive(*shape, 8, dtype=FP8)


def _product_sample() -> Call:
    (a, a_scales), (b, b_scales) = _operand(128), _operand(128)
    return Call(zeros(128, 128), a, b, a_scales, b_scales, positive(1, scale=0.01))


@reference("_C::cutlass_scaled_fp4_mm", Layout(), _product_sample)
def product(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    alpha: Tensor | float,
    bias: Tensor | None = None,
) -> None:
    sums = _dequantized(a, _bytes_of(block_scale_a)) @ _dequantized(b, _bytes_of(block_scale_b)).T * alpha
    out.copy_(sums if bias is None else sums + bias)


def _flashinfer_sample() -> Call:
    _, a, b, a_scales, b_scales, alpha = _product_sample().args
    return Call(a, b.T, a_scales, b_scales.T, alpha, backend="cutlass")


@reference(
    "flashinfer.gemm.gemm_base:mm_fp4",
    Layout(follows="a b b_descale"),
    _flashinfer_sample,
    ignores="out_dtype out enable_pdl batch_invariant",
)
def flashinfers_product(
    returned: Tensor,
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | None = None,
    backend: str = "auto",
    use_nvfp4: bool = True,
) -> None:
    if backend == "trtllm" or not use_nvfp4:
        raise NoReference("shuffled weights or MXFP4")
    product(returned, a, b.T, a_descale, b_descale.T, 1.0 if alpha is None else alpha)


def _group_sample() -> Call:
    (a, _), (_, a_scales), (b, b_scales) = _operand(8), _operand(256), _operand(2, 128)
    sizes = ints([[3, 128, 128], [5, 128, 128]])
    return Call(
        zeros(8, 128), a, b, a_scales, b_scales, positive(2, scale=0.01), sizes, ints([0, 3]), ints([0, 128])
    )


@reference("_C::cutlass_fp4_group_mm", Layout(), _group_sample)
def product_by_expert(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_blockscale: Tensor,
    b_blockscales: Tensor,
    alphas: Tensor,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    sf_offsets: Tensor,
) -> None:
    for expert, count in enumerate(problem_sizes[:, 0].tolist()):
        if count:
            rows = slice(start := int(expert_offsets[expert]), start + count)
            scales = a_blockscale[int(sf_offsets[expert]) :], b_blockscales[expert]
            product(out[rows], a[rows], b[expert], *scales, alphas[expert])
