"""RMS norms."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.gpu.references.layouts import ROWS, Layout
from vllm_harness.gpu.references.registry import first, reference
from vllm_harness.gpu.references.samples import Call, normal, positive, zeros


def normed(rows: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    unit = functional.rms_norm(rows.float(), rows.shape[-1:], eps=epsilon)
    if weight is not None and weight.dim() > 1:  # a row of weights for each layer
        weight = weight.view(len(weight), *[1] * (rows.dim() - 2), -1)
    return unit if weight is None else unit * weight


@reference(
    "_C::rms_norm",
    Layout(follows="input weight"),
    lambda: Call(zeros(5, 256), normal(5, 256), normal(256), 1e-6),
)
def rms_norm(result: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    result.copy_(normed(input, weight, epsilon).view(result.shape))


def _with_a_residual() -> Call:
    return Call(normal(5, 256), normal(5, 256), normal(256), 1e-6)


@reference("_C::fused_add_rms_norm", Layout("0.36.0", input=ROWS, residual=ROWS), _with_a_residual)
def add_and_norm(input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
    input.copy_(normed(residual.add_(input), weight, epsilon))


@reference(
    "flashinfer.norm:gemma_rmsnorm",
    Layout(follows="input"),
    lambda: Call(normal(5, 256), normal(256)),
    ignores="out enable_pdl",
)
def norm_about_one(returned: Tensor, input: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    rms_norm(returned, input, weight.float() + 1, eps)


@reference(
    "flashinfer.norm:gemma_fused_add_rmsnorm",
    Layout(follows="input residual"),
    _with_a_residual,
    ignores="enable_pdl",
)
def add_and_norm_about_one(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    add_and_norm(input, residual, weight.float() + 1, eps)


def _streams() -> Call:
    weights = (normal(*shape, dtype=torch.float32, scale=0.02) for shape in ((8, 4 * 4096), (2,), (8,)))
    block = normal(2, 4096), positive(2, 4)
    return Call(normal(2, 4, 4096), *block, *weights, normal(4096), 2.0, 1e-6, 1e-6, 1e-6, True)


@reference("_C::hy_v4_ihc_boundary", Layout(), _streams, compared=first(3))
def mix_streams(
    returned: tuple[Tensor, ...],
    residual: Tensor,
    x: Tensor | None,
    post: Tensor | None,
    weight: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    norm_weight: Tensor | None,
    magnitude: float,
    hc_eps: float,
    rms_eps: float,
    variance_eps: float,
    round_before_norm: bool,
) -> None:
    """Hyper-connections: a block's output joins each stream, and the next block reads a mix of them."""
    hidden, gates, streams = returned[:3]
    if x is not None and post is not None:
        residual = streams.copy_(residual.float() + post[..., None] * x[:, None].float())
    logits = (normed(residual.flatten(1), None, rms_eps) @ weight.T).unflatten(1, (2, -1))
    into, out_of = (logits * hc_scale[:, None] + hc_base.view(2, -1)).sigmoid().unbind(1)
    gates.copy_(magnitude * out_of + hc_eps)
    mixed = ((into + hc_eps)[..., None] * residual.float()).sum(1)
    mixed = mixed.to(hidden.dtype) if round_before_norm else mixed
    hidden.copy_(mixed if norm_weight is None else normed(mixed, norm_weight, variance_eps))
