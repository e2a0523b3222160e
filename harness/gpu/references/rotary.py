"""Rotary embeddings."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from vllm_harness.gpu.references.layouts import DENSE, Layout
from vllm_harness.gpu.references.norms import rms_norm
from vllm_harness.gpu.references.registry import reference, within
from vllm_harness.gpu.references.samples import Call, ints, normal, zeros


def _by_token(tensor: Tensor, call: Any) -> list[int]:
    """The kernel gets one stride between tokens, and takes the query's stride between heads for both."""
    axes, query = call["positions"].dim(), call["query"]
    tokens = [tensor.stride(axes - 1) * math.prod(tensor.shape[axis + 1 : axes]) for axis in range(axes)]
    head = query.stride(-2) if query.dim() == axes + 2 else call["head_size"]
    return [*tokens, head, 1] if tensor.dim() == axes + 2 else [*tokens, 1]


def _positions() -> Tensor:
    return ints([0, 7, 3, 15, 1], torch.int64)


@reference(
    "_C::rotary_embedding",
    Layout("0.36.0", query=_by_token, key=_by_token, positions=DENSE, cos_sin_cache=DENSE),
    lambda: Call(_positions(), normal(5, 256), normal(5, 128), 64, normal(16, 32), True),
)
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
    rows = within(positions.flatten(), len(cos_sin_cache), "cos_sin_cache", "load")
    cos, sin = cos_sin_cache[rows, None].float().chunk(2, -1)
    sin, half = -sin if inverse else sin, cos.shape[-1]
    for tensor in (query, key):
        if tensor is not None and tensor.numel():
            part = tensor.view(len(cos), -1, head_size)[..., rope_dim_offset:][..., : 2 * half]
            x, y = part.chunk(2, -1) if is_neox else (part[..., ::2], part[..., 1::2])
            turned = x * cos - y * sin, y * cos + x * sin
            x.copy_(turned[0])
            y.copy_(turned[1])


@reference(
    "_C::rotary_embedding_out",
    Layout(follows="query key query_out key_out"),
    lambda: Call(
        _positions(), normal(5, 256), normal(5, 128), zeros(5, 256), zeros(5, 128), 64, normal(16, 64), False
    ),
)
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


@reference(
    "_C::fused_qk_norm_rope",
    Layout(),
    lambda: Call(
        normal(5, 512), 4, 2, 2, 64, 1e-6, normal(64), normal(64), normal(16, 64), True, _positions()
    ),
    ignores="num_heads_v forced_token_heads_per_warp",
)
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
