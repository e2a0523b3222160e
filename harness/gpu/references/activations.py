"""Activations, gated and plain."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from vllm_harness.gpu.references.layouts import DENSE, Layout
from vllm_harness.gpu.references.registry import reference
from vllm_harness.gpu.references.samples import Call, normal, zeros

Activation = Callable[[Tensor], Tensor]
_LAYOUT = Layout("0.36.0", input=DENSE, out=DENSE, result=DENSE)
_TANH_GELU = functools.partial(functional.gelu, approximate="tanh")


def gated(activation: Activation, rows: Tensor) -> Tensor:
    """The first half of each row is the gate. Its activation is rounded before the product."""
    gate, up = rows.chunk(2, -1)
    return activation(gate.float()).to(rows.dtype) * up


_PLAIN: dict[str, Activation] = {
    "gelu_new": lambda x: _TANH_GELU(x.float()),
    "gelu_fast": lambda x: _TANH_GELU(x.float()),
    "gelu_quick": lambda x: x.float() * (1.702 * x.float()).sigmoid(),
    "relu_squared": lambda x: x.float().relu().square(),
}
_GATED: dict[str, Activation] = {
    "silu_and_mul": functools.partial(gated, functional.silu),
    "mul_and_silu": lambda x: gated(functional.silu, x.roll(x.shape[-1] // 2, -1)),
    "gelu_and_mul": functools.partial(gated, functional.gelu),
    "gelu_tanh_and_mul": functools.partial(gated, _TANH_GELU),
}


def _activate(
    activation: Activation, input: Tensor, out: Tensor | None = None, result: Tensor | None = None
) -> None:
    target = result if out is None else out
    assert target is not None
    target.copy_(activation(input).view(target.shape))


def _sample(*more: float, width: int = 128) -> Callable[[], Call]:
    return lambda: Call(zeros(5, 64), normal(5, width, scale=3), *more)


for _name, _activation in (_PLAIN | _GATED).items():
    _declare = reference(f"_C::{_name}", _LAYOUT, _sample(width=128 if _name in _GATED else 64))
    _declare(functools.partial(_activate, _activation))


@reference("_C::fatrelu_and_mul", _LAYOUT, _sample(0.5))
def thresholded(out: Tensor, input: Tensor, threshold: float) -> None:
    out.copy_(gated(lambda gate: functional.threshold(gate, threshold, 0.0), input))


def _clamped_swiglu(gate: Tensor, up: Tensor, alpha: float, beta: float, limit: float) -> Tensor:
    gate = gate.float().clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.float().clamp(-limit, limit) + beta)


@reference("_C::swigluoai_and_mul", _LAYOUT, _sample(1.702, 4.0))
def interleaved_swiglu(out: Tensor, input: Tensor, alpha: float, limit: float) -> None:
    out.copy_(_clamped_swiglu(input[..., ::2], input[..., 1::2], alpha, 1.0, limit))


@reference("_C::silu_and_mul_with_clamp", _LAYOUT, _sample(4.0))
def clamped_swiglu(
    result: Tensor, input: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0
) -> None:
    gate, up = input.chunk(2, -1)
    result.copy_(_clamped_swiglu(gate, up, alpha, beta, limit))


@reference("_C::situ_and_mul", _LAYOUT, _sample(2.0, 3.0))
def soft_capped_swiglu(out: Tensor, input: Tensor, beta: float, linear_beta: float) -> None:
    gate, up = input.float().chunk(2, -1)
    up = linear_beta * (up / linear_beta).tanh() if linear_beta > 0 else up
    out.copy_(beta * (gate / beta).tanh() * gate.sigmoid() * up)
