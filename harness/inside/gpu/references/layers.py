"""Norms, rotary embeddings, activations and small products."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.inside.gpu.references.registry import NoReference, reference

_TANH_GELU = functools.partial(functional.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "gelu_quick": lambda x: x * (1.702 * x).sigmoid(),
    "relu_squared": lambda x: x.relu().square(),
    "silu_and_mul": lambda x: gated(functional.silu, *x.chunk(2, -1)),
    "mul_and_silu": lambda x: gated(functional.silu, *x.chunk(2, -1)[::-1]),
    "gelu_and_mul": lambda x: gated(functional.gelu, *x.chunk(2, -1)),
    "gelu_tanh_and_mul": lambda x: gated(_TANH_GELU, *x.chunk(2, -1)),
}


def gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _activate(name: str, input: Tensor, out: Tensor | None = None, result: Tensor | None = None) -> None:
    target = result if out is None else out
    assert target is not None
    target.copy_(_ACTIVATIONS[name](input.float()).view(target.shape))


for _name in _ACTIVATIONS:
    reference(f"_C::{_name}")(functools.partial(_activate, _name))


@reference("_C::swigluoai_and_mul")
def interleaved_swiglu(out: Tensor, input: Tensor, alpha: float, limit: float) -> None:
    gate, up = input[..., ::2].float().clamp(max=limit), input[..., 1::2].float().clamp(-limit, limit)
    out.copy_(gate * (alpha * gate).sigmoid() * (up + 1))


def normed(rows: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    unit = functional.rms_norm(rows.float(), rows.shape[-1:], eps=epsilon)
    if weight is not None and weight.dim() > 1:  # a row of weights for each layer
        weight = weight.view(len(weight), *[1] * (rows.dim() - 2), -1)
    return unit if weight is None else unit * weight


@reference("_C::rms_norm")
def rms_norm(result: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    result.copy_(normed(input, weight, epsilon).view(result.shape))


@reference("_C::fused_add_rms_norm")
def add_and_norm(input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
    input.copy_(normed(residual.add_(input), weight, epsilon))


@reference("flashinfer gemma_rmsnorm", ignores="out enable_pdl")
def norm_about_one(returned: Tensor, input: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    rms_norm(returned, input, weight.float() + 1, eps)


@reference("flashinfer gemma_fused_add_rmsnorm", ignores="enable_pdl")
def add_and_norm_about_one(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    add_and_norm(input, residual, weight.float() + 1, eps)


@reference("_C::rotary_embedding")
def rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    cos, sin = cos_sin_cache[positions.flatten() % len(cos_sin_cache), None].float().chunk(2, -1)
    sin, half = -sin if inverse else sin, cos.shape[-1]
    for tensor in (query, key):
        if tensor is not None and tensor.numel():
            part = tensor.view(len(cos), -1, head_size)[..., rope_dim_offset:][..., : 2 * half]
            x, y = part.chunk(2, -1) if is_neox else (part[..., ::2], part[..., 1::2])
            turned = x * cos - y * sin, y * cos + x * sin
            x.copy_(turned[0])
            y.copy_(turned[1])


@reference("_C::rotary_embedding_out")
def rotate_a_copy(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    query_out: Tensor,
    key_out: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    for source, target in ((query, query_out), (key, key_out)):
        if source is not None and target is not None:
            rotate(positions, target.copy_(source), None, head_size, cos_sin_cache, is_neox)


@reference("_C::fused_qk_norm_rope", ignores="num_heads_v forced_token_heads_per_warp")
def norm_and_rotate(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor | None,
    is_neox: bool,
    position_ids: Tensor | None,
) -> None:
    heads = qkv.view(len(qkv), -1, head_dim)
    query, key = heads[:, :num_heads_q], heads[:, num_heads_q:][:, :num_heads_k]
    rms_norm(query, query, q_weight, eps)
    rms_norm(key, key, k_weight, eps)
    if cos_sin_cache is not None and position_ids is not None:
        rotate(position_ids, query, key, head_dim, cos_sin_cache, is_neox)


@reference("_C::hy_v4_ihc_boundary")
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


@reference("_C::vocab_parallel_embedding")
def embed_own_share(
    out: Tensor,
    input_ids: Tensor,
    weight: Tensor,
    org_vocab_start_index: int,
    org_vocab_end_index: int,
    num_org_vocab_padding: int,
    added_vocab_start_index: int,
    added_vocab_end_index: int,
) -> None:
    out.zero_()
    padded = org_vocab_end_index - org_vocab_start_index + num_org_vocab_padding
    for first, end, row in (
        (org_vocab_start_index, org_vocab_end_index, 0),
        (added_vocab_start_index, added_vocab_end_index, padded),
    ):
        own = (input_ids >= first) & (input_ids < end)
        out[own] = weight[input_ids[own] - first + row]


@reference("_C::dsv3_fused_a_gemm", ignores="enable_pdl")
def product(output: Tensor, mat_a: Tensor, mat_b: Tensor) -> None:
    output.copy_(mat_a.float() @ mat_b.float())


@reference("_C::fp32_router_gemm", "_moe_C::dsv3_router_gemm")
def product_with_weight(output: Tensor, mat_a: Tensor, mat_b: Tensor) -> None:
    product(output, mat_a, mat_b.T)


@reference("vllm ll_bf16_gemm", "vllm LLFp32WGemm", ignores="output_dtype")
def router_product(returned: Tensor, hidden_states: Tensor, router_weight: Tensor) -> None:
    if returned.shape != (len(hidden_states), len(router_weight)):
        raise NoReference("a result of another shape")
    product(returned, hidden_states, router_weight.T)


@reference("vllm Sm90BF16x3RouterGemmKernel")
def router_product_in_thirds(returned: Tensor, x: Tensor, weight: Tensor) -> None:
    router_product(returned, x, weight)


@reference("_C::apply_repetition_penalties_")
def penalise(logits: Tensor, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor) -> None:
    penalty = torch.where(prompt_mask | output_mask, repetition_penalties[:, None], 1.0)
    logits.copy_(torch.where(logits > 0, logits / penalty, logits * penalty))
