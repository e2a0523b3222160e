"""Products of fp8 or int8 values, with their scales."""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_harness.gpu.references.layouts import Layout
from vllm_harness.gpu.references.quantized import spread
from vllm_harness.gpu.references.registry import NoReference, reference
from vllm_harness.gpu.references.samples import BF16, FP8, Call, ints, normal, positive, zeros

_OPERANDS = Layout(follows="out a b a_scales b_scales self mat2 scale_a scale_b")


def _operands(kind: torch.dtype = FP8) -> tuple[Tensor, ...]:
    size = 1 if kind.is_floating_point else 20
    a, b = normal(16, 128, dtype=kind, scale=size), normal(64, 128, dtype=kind, scale=size).T
    return a, b, positive(16, 1, scale=0.1 / size), positive(1, 64, scale=0.1 / size)


@reference("_C::cutlass_scaled_mm", _OPERANDS, lambda: Call(zeros(16, 64), *_operands(), normal(64)))
def scaled_product(
    out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None
) -> None:
    a_scales = a_scales if a_scales.dim() == 2 else a_scales.view(-1, 1)
    b_scales = b_scales if b_scales.dim() == 2 and b_scales.numel() != b.shape[1] else b_scales.view(1, -1)
    product = (a.float() * spread(a_scales, *a.shape)) @ (b.float() * spread(b_scales, *b.shape))
    out.copy_(product if bias is None else product + bias)


@reference(
    "_C::cutlass_scaled_mm_azp",
    _OPERANDS,
    lambda: Call(zeros(16, 64), *_operands(torch.int8), ints([[*range(64)]]), ints([[2]] * 16), None),
)
def product_with_zero_points(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    azp_adj: Tensor,
    azp: Tensor | None,
    bias: Tensor | None,
) -> None:
    """`azp_adj` has the sums of `b`'s columns, and with one zero point for all tokens, that as a factor."""
    sums = a.double() @ b.double() - azp_adj.view(1, -1) * (1 if azp is None else azp.view(-1, 1))
    product = sums * a_scales.view(-1, 1) * b_scales.view(1, -1)
    out.copy_(product if bias is None else product + bias)


@reference(
    "aten::_scaled_mm",
    _OPERANDS,
    lambda: Call(*_operands(), out_dtype=BF16),
    ignores="out_dtype use_fast_accum",
)
def torchs_product(
    returned: Tensor, self: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None
) -> None:
    if scale_a.dtype != torch.float32:
        raise NoReference(f"scales in {scale_a.dtype}")
    scaled_product(returned, self, mat2, scale_a, scale_b, bias)


@reference(
    "flashinfer.gemm.gemm_base:bmm_fp8",
    Layout(follows="A B"),
    lambda: Call(
        normal(1, 16, 128, dtype=FP8), normal(1, 64, 128, dtype=FP8).mT, positive(1), positive(1), BF16
    ),
    ignores="dtype out backend batch_invariant",
)
def batched_product(
    returned: Tensor, A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, bias: Tensor | None = None
) -> None:
    for out, a, b in zip(returned, A, B, strict=True):
        scaled_product(out, a, b, A_scale, B_scale, bias)


def _block_operands() -> Call:
    a, b = normal(128, 256, dtype=FP8), normal(128, 256, dtype=FP8)
    return Call(a, positive(128, 2, scale=0.1), b, positive(1, 2), zeros(128, 128), disable_ue8m0_cast=True)


@reference(
    "deep_gemm::fp8_fp4_gemm_nt",
    Layout(follows="a sfa b sfb d"),
    _block_operands,
    ignores="recipe recipe_a recipe_b compiled_dims disable_ue8m0_cast",  # the scales' shapes give the recipe
)
def block_product(a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor, d: Tensor, epilogue_kind: int = 0) -> None:
    if epilogue_kind or (a.dtype, b.dtype, sfa.dtype, sfb.dtype) != (FP8, FP8, torch.float32, torch.float32):
        raise NoReference("an epilogue, fp4 or packed scales")
    scaled_product(d, a, b.T, sfa, sfb.T, None)
