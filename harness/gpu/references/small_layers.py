"""Embeddings, the products of routers, and penalties."""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_harness.gpu.references.layouts import Layout
from vllm_harness.gpu.references.registry import NoReference, first, reference
from vllm_harness.gpu.references.samples import BF16, Call, ints, normal, positive, zeros


@reference(
    "_C::vocab_parallel_embedding",
    Layout(),
    lambda: Call(zeros(4, 64), ints([3, 9, 20, 33], torch.int64), normal(24, 64), 8, 22, 2, 32, 36),
)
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
    for start, end, row in (
        (org_vocab_start_index, org_vocab_end_index, 0),
        (added_vocab_start_index, added_vocab_end_index, padded),
    ):
        own = (input_ids >= start) & (input_ids < end)
        out[own] = weight[input_ids[own] - start + row]


@reference(
    "_C::dsv3_fused_a_gemm",
    Layout(follows="mat_a mat_b"),
    lambda: Call(zeros(2, 2112), normal(2, 7168, scale=0.02), normal(2112, 7168).T),
    ignores="enable_pdl",
    compared=first(1),
)
def product(output: Tensor, mat_a: Tensor, mat_b: Tensor) -> None:
    output.copy_(mat_a.float() @ mat_b.float())


def _router(weight_dtype: torch.dtype, width: int = 3072) -> tuple[Tensor, Tensor]:
    return normal(2, width), normal(256, width, dtype=weight_dtype, scale=0.02)


@reference(
    "_C::fp32_router_gemm",
    Layout(),
    lambda: Call(zeros(2, 256, dtype=torch.float32), *_router(torch.float32)),
)
@reference(
    "_moe_C::dsv3_router_gemm",
    Layout(),
    lambda: Call(zeros(2, 256, dtype=torch.float32), *_router(BF16, 7168)),
)
def product_with_weight(output: Tensor, mat_a: Tensor, mat_b: Tensor) -> None:
    product(output, mat_a, mat_b.T)


_OF_A_ROUTER = Layout(follows="hidden_states router_weight x weight")


@reference("the bfloat16 router product", _OF_A_ROUTER, lambda: Call(*_router(BF16)), ignores="output_dtype")
@reference(
    "the float32 router product", _OF_A_ROUTER, lambda: Call(*_router(torch.float32)), ignores="output_dtype"
)
def router_product(returned: Tensor, hidden_states: Tensor, router_weight: Tensor) -> None:
    if returned.shape != (len(hidden_states), len(router_weight)):
        raise NoReference("a result of another shape")
    product(returned, hidden_states, router_weight.T)


@reference("the skinny product", Layout(follows="a"), lambda: Call(*_router(BF16)), ignores="config")
def skinny_product(returned: Tensor, a: Tensor, b: Tensor, residual: Tensor | None = None) -> None:
    returned.copy_(a.float() @ b.float().T + (0 if residual is None else residual))


@reference("the router product in thirds", _OF_A_ROUTER, lambda: Call(*_router(torch.float32)))
def router_product_in_thirds(returned: Tensor, x: Tensor, weight: Tensor) -> None:
    router_product(returned, x, weight)


@reference(
    "_C::apply_repetition_penalties_",
    Layout(),
    lambda: Call(normal(3, 100, dtype=torch.float32), normal(3, 100) > 1, normal(3, 100) > 1, positive(3)),
)
def penalise(logits: Tensor, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor) -> None:
    penalty = torch.where(prompt_mask | output_mask, repetition_penalties[:, None], 1.0)
    logits.copy_(torch.where(logits > 0, logits / penalty, logits * penalty))
