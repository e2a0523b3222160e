"""How far a correct kernel may be from the reference: no hand-picked `atol`.

The allowance is a small multiple of plain PyTorch's error at the same precision. That error can be small by
luck, so a floor is added: the error expected from rounding each score and each weight once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_harness.kernels.problem import OUTPUT_SCALE, Sequence
from vllm_harness.kernels.reference import Attention, attend
from vllm_harness.strategies.kernel.case import KernelCase, Request

PYTORCH_MULTIPLE = 2
FLOOR_MULTIPLE = 4

# The largest relative error of one rounding. For float32 it is that of a short chain, as in a dot product.
_ROUNDING = {"float32": 2**-21, "tf32": 2**-10, "float16": 2**-11, "bfloat16": 2**-8, "fp8": 2**-4}
# Half of the smallest positive number: what is lost to underflow. Weights are scaled by 256 before fp8.
_UNDERFLOW = {"float32": 2**-100, "tf32": 2**-100, "float16": 2**-25, "bfloat16": 2**-100, "fp8": 2**-18}


@dataclass(frozen=True)
class Expected:
    values: Tensor
    allowance: Tensor


def expect(case: KernelCase, sequences: list[Sequence]) -> tuple[Expected, Expected]:
    """The outputs and the log-sum-exps of the batch's queries."""
    pairs = zip(case.requests, sequences, strict=True)
    columns = zip(
        *(_expect(case, request, sequence) for request, sequence in pairs if request.query), strict=True
    )
    output, output_allowance, lse, lse_allowance = map(torch.cat, columns)
    return Expected(output, output_allowance), Expected(lse, lse_allowance)


def _expect(case: KernelCase, request: Request, sequence: Sequence) -> tuple[Tensor, ...]:
    exact = attend(case, request, sequence)
    plain = attend(case, request, sequence, getattr(torch, case.dtype))
    output_floor, lse_floor = _rounding_floor(case, request, sequence, exact)

    output = exact.output
    pytorch_error = (plain.output - output).abs().amax(dim=2, keepdim=True)
    allowance = PYTORCH_MULTIPLE * pytorch_error + FLOOR_MULTIPLE * output_floor
    # However coarse the scores are, an output is an average of values.
    allowance = allowance.clamp(max=2 * sequence.values.abs().max().item())
    if case.fp8_output:
        output = output.clamp(-448 * OUTPUT_SCALE, 448 * OUTPUT_SCALE)
        allowance = allowance + PYTORCH_MULTIPLE * (_ROUNDING["fp8"] * output.abs() + 2**-10 * OUTPUT_SCALE)
    lse_allowance = PYTORCH_MULTIPLE * (plain.lse - exact.lse).abs() + FLOOR_MULTIPLE * lse_floor
    return output, allowance, exact.lse, lse_allowance


def _rounding_floor(
    case: KernelCase, request: Request, sequence: Sequence, exact: Attention
) -> tuple[Tensor, Tensor]:
    """First-order errors of the output and the log-sum-exp. Keys round independently, so squares add."""
    # A GPU's tensor cores cut float32 down to TF32, and add fp8 products with about float16's precision.
    products = "tf32" if sequence.keys.is_cuda and case.dtype == "float32" else case.dtype
    stored_weights = "fp8" if case.fp8_query else products
    values = sequence.values.double().repeat_interleave(case.group, dim=1).transpose(0, 1)
    values = torch.nn.functional.pad(values, (0, 0, 0, int(case.sinks)))
    output = exact.output.transpose(0, 1)

    # A soft cap and ALiBi pass through float32 numbers that may be far larger than the score.
    detour = case.softcap + (request.length if case.alibi != "none" else 0)
    score_error = (
        _ROUNDING[products] * (2 + exact.scores.nan_to_num(neginf=0).abs()) + _ROUNDING["float32"] * detour
    )
    # An error in a score moves the output toward that key's value: the sum below is of (value - output)².
    pull = (exact.weights * score_error).square()
    total_pull = pull.sum(dim=2, keepdim=True)
    from_scores = pull @ values.square() - 2 * output * (pull @ values) + output.square() * total_pull
    weight_error = (
        _ROUNDING[stored_weights] * exact.weights + _UNDERFLOW[stored_weights] * exact.scores.isfinite()
    )
    from_weights = weight_error.square() @ values.square()
    from_output = (_ROUNDING[products] * output.abs() + _UNDERFLOW[products]).square()

    output_floor = (from_scores.clamp(min=0) + from_weights + from_output).sqrt().transpose(0, 1)
    return output_floor, total_pull[..., 0].sqrt().T + _ROUNDING[products] * (1 + exact.lse.abs())


@dataclass(frozen=True)
class Worst:
    """The element that uses the largest share of its allowance."""

    index: tuple[int, ...]
    actual: float
    expected: float
    allowance: float

    @property
    def error(self) -> float:
        return abs(self.actual - self.expected)

    @property
    def share(self) -> float:
        """Above 1 is a failure."""
        if self.error == 0:
            return 0.0
        return self.error / self.allowance if math.isfinite(self.error) and self.allowance else math.inf


def worst_element(actual: Tensor, expected: Expected) -> Worst:
    allowance = expected.allowance
    if actual.dim() == 3:
        # A row of zeros never passes for an average of values, however large the allowance.
        size = expected.values.abs().amax(dim=2, keepdim=True)
        blank = (actual == 0).all(dim=2, keepdim=True) & (size > 1e-3)
        allowance = torch.where(blank, allowance.minimum(size / 2), allowance)
    error = (actual - expected.values).abs()
    share = torch.where(error == 0, 0, error / allowance).nan_to_num(nan=math.inf, posinf=math.inf)
    index = tuple(int(part) for part in torch.unravel_index(share.argmax(), share.shape))
    return Worst(index, actual[index].item(), expected.values[index].item(), allowance[index].item())
