"""The choice of experts, and the sorting of tokens by expert."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_harness.gpu.references.layouts import DENSE, Layout
from vllm_harness.gpu.references.registry import first, reference, within
from vllm_harness.gpu.references.samples import Call, ints, normal, positive, zeros


def _best(merits: Tensor, count: int) -> Tensor:
    """Of those that tie, the lowest id wins."""
    return merits.nan_to_num(0).sort(dim=1, descending=True, stable=True).indices[:, :count]


def _choose(
    into: tuple[Tensor, Tensor],
    scores: Tensor,
    merits: Tensor,
    renormalize: bool,
    factor: float,
    is_padding: Tensor | None,
) -> None:
    weights, experts = into
    chosen = _best(merits, experts.shape[1])
    shares = scores.gather(1, chosen)
    weights.copy_(factor * (shares / shares.sum(1, keepdim=True) if renormalize else shares))
    experts.copy_(chosen)
    if is_padding is not None:
        weights.masked_fill_(is_padding[: len(weights), None], 0)
        experts.masked_fill_(is_padding[: len(weights), None], -1)


def _route(
    score: Callable[[Tensor], Tensor],
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    scores = score(gating_output.float())
    merits = scores if bias is None else scores + bias
    into = topk_weights, topk_indices if topk_indices.is_signed() else topk_indices.view(torch.int32)
    _choose(into, scores, merits, renormalize, routed_scaling_factor, is_padding)
    token_expert_indices.copy_(torch.arange(topk_indices.numel()).view(topk_indices.shape[::-1]).T)


def _route_sample(*more: Any) -> Callable[[], Call]:
    def outputs() -> list[Tensor]:
        return [zeros(5, 2, dtype=kind) for kind in (torch.float32, torch.int32, torch.int32)]

    return lambda: Call(*outputs(), normal(5, 8).round(), True, None, *more)  # with ties


_ROUTED = Layout(follows="gating_output")
reference("_moe_C::topk_softmax", _ROUTED, _route_sample(None))(
    functools.partial(_route, lambda logits: logits.softmax(1))
)
reference("_moe_C::topk_sigmoid", _ROUTED, _route_sample(2.0, None))(functools.partial(_route, torch.sigmoid))


@reference(
    "_moe_C::grouped_topk",
    Layout("0.36.0", scores=DENSE),
    lambda: Call(normal(5, 16, dtype=torch.float32), 4, 2, 3, True, 2.5, positive(16, scale=0.1), 1),
    ignores="topk",
)
def route_by_group(
    returned: tuple[Tensor, Tensor],
    scores: Tensor,
    n_group: int,
    topk_group: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int = 0,
    is_padding: Tensor | None = None,
) -> None:
    scores = scores.float().sigmoid() if scoring_func else scores.float()
    groups = (scores + bias).nan_to_num(0).unflatten(1, (n_group, -1))
    best = _best(groups.topk(min(2, groups.shape[2])).values.sum(2), topk_group)
    kept = torch.zeros(groups.shape[:2], dtype=torch.bool).scatter(1, best, True)
    merits = groups.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    _choose(returned, scores, merits, renormalize, routed_scaling_factor, is_padding)


def local_ids(experts: Tensor, expert_map: Tensor | None) -> Tensor:
    """Return -1 for padding, for an expert of another rank, and for an id past the last expert."""
    experts = experts.long()
    if expert_map is None:
        return experts
    is_unknown = (experts < 0) | (experts >= len(expert_map))
    return expert_map[experts.masked_fill(is_unknown, 0)].long().masked_fill(is_unknown, -1)


def _int32(*shape: int) -> Tensor:
    return zeros(*shape, dtype=torch.int32)


def _routes() -> Tensor:
    """No expert has two, since the kernels leave the order within an expert to chance."""
    return ints([[3, 0], [5, 9], [1, 6]])


@reference(
    "_moe_C::moe_align_block_size",
    Layout(),
    lambda: Call(_routes(), 8, 4, _int32(24), _int32(6), _int32(1), None),
)
def sort_by_expert(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    maybe_expert_map: Tensor | None = None,
    scatter_idx: Tensor | None = None,
) -> None:
    routes, used = local_ids(topk_ids.flatten(), maybe_expert_map), 0
    sorted_token_ids.fill_(len(routes))
    experts_ids.fill_(-1)
    for expert in routes[(routes >= 0) & (routes < num_experts)].unique().tolist():
        rows = (routes == expert).nonzero()[:, 0]
        sorted_token_ids[used * block_size :][: len(rows)] = rows
        experts_ids[used : (used := used - -len(rows) // block_size)] = expert
    num_tokens_post_pad.fill_(used * block_size)
    if scatter_idx is not None:
        scatter_idx.view(-1).copy_(torch.arange(len(routes)).masked_fill(routes < 0, -1))


@reference(
    "_moe_C::moe_lora_align_block_size",
    Layout(),
    lambda: Call(
        *(_routes(), ints([0, 0, 0]), 10, 4, 1, 24, 6, _int32(24), _int32(6), _int32(1)),
        *(ints([1, 0]), ints([0, -1]), None),
    ),
)
def sort_by_adapter_and_expert(
    topk_ids: Tensor,
    token_lora_mapping: Tensor,
    num_experts: int,
    block_size: int,
    max_loras: int,
    max_num_tokens_padded: int,
    max_num_m_blocks: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    adapter_enabled: Tensor,
    lora_ids: Tensor,
    maybe_expert_map: Tensor | None = None,
) -> None:
    routes = local_ids(topk_ids, maybe_expert_map)
    for slot in lora_ids[: max_loras + 1].tolist():
        if 0 <= slot < max_loras and adapter_enabled[slot]:
            sort_by_expert(
                routes.masked_fill(token_lora_mapping[: len(routes), None] != slot, -1),
                num_experts,
                block_size,
                sorted_token_ids[slot * max_num_tokens_padded :][:max_num_tokens_padded],
                experts_ids[slot * max_num_m_blocks :][:max_num_m_blocks],
                num_tokens_post_pad[slot],
            )


@reference("_moe_C::moe_sum", Layout(follows="input topk_ids"), lambda: Call(normal(5, 3, 64), zeros(5, 64)))
def add_up(
    input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    if topk_ids is not None:
        input = input.masked_fill(local_ids(topk_ids, expert_map)[..., None] < 0, 0)
    output.copy_(input.float().sum(1))


def _sorted(topk_ids: Tensor, expert_map: Tensor | None, experts: int, offsets: Tensor) -> Tensor:
    """Return the routes in the order of their experts, those of other ranks last, and fill `offsets`."""
    ids = topk_ids.flatten().long()
    own = local_ids(ids, expert_map)
    keys = torch.where((ids < 0) | (ids >= experts), experts, torch.where(own < 0, ids + experts, own))
    ordered, order = keys.sort(stable=True)
    offsets.copy_(torch.searchsorted(ordered, torch.arange(len(offsets))))
    return order


def _permute_sample(*scratch: int) -> Callable[[], Call]:
    def sample() -> Call:
        outputs = zeros(6, 64), zeros(11, dtype=torch.int64), _int32(3, 2), _int32(6)
        spare = (zeros(size, dtype=torch.int32 if at else torch.int8) for at, size in enumerate(scratch))
        return Call(
            normal(3, 64), _routes(), ints([[0, 1], [2, 3], [4, 5]]), None, 10, 10, 2, *outputs, *spare
        )

    return sample


@reference("_moe_C::moe_permute", Layout("0.36.0", input=DENSE), _permute_sample(), ignores="n_local_expert")
@reference(
    "_moe_C::moe_permute_with_scratch",
    Layout("0.36.0", input=DENSE),
    _permute_sample(1 << 16, 6, 6, 6),
    ignores="n_local_expert sort_workspace permuted_experts_id sorted_row_idx topk_ids_for_sort",
    compared=first(7),
)
def permute(
    input: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    expert_map: Tensor | None,
    n_expert: int,
    topk: int,
    permuted_input: Tensor,
    expert_first_token_offset: Tensor,
    inv_permuted_idx: Tensor,
    permuted_idx: Tensor,
) -> None:
    sources = token_expert_indices.flatten()[
        _sorted(topk_ids, expert_map, n_expert, expert_first_token_offset)
    ]
    inv_permuted_idx.view(-1)[sources.long()] = torch.arange(len(sources), dtype=torch.int32)
    kept = sources[: int(expert_first_token_offset[-1])]
    permuted_idx[: len(kept)] = kept
    take_rows(input, kept // topk, permuted_input)


@reference(
    "_moe_C::moe_unpermute",
    Layout("0.36.0", permuted_hidden_states=DENSE, hidden_states=DENSE),
    lambda: Call(
        normal(6, 64),
        positive(3, 2),
        ints([[2, 0], [5, 4], [1, 3]]),
        ints([0, 5], torch.int64),
        2,
        zeros(3, 64),
    ),
)
def unpermute(
    permuted_hidden_states: Tensor,
    topk_weights: Tensor,
    inv_permuted_idx: Tensor,
    expert_first_token_offset: Tensor | None,
    topk: int,
    hidden_states: Tensor,
) -> None:
    places = inv_permuted_idx.view(-1, topk)[: len(hidden_states)]
    skipped = places >= (math.inf if expert_first_token_offset is None else expert_first_token_offset[-1])
    places = within(
        places.masked_fill(skipped, 0), len(permuted_hidden_states), "permuted_hidden_states", "load"
    )
    rows = permuted_hidden_states[places].float() * topk_weights.view(-1, topk, 1)[: len(places)]
    hidden_states.copy_(rows.masked_fill(skipped[..., None], 0).sum(1))


@reference(
    "_moe_C::shuffle_rows",
    Layout("0.36.0", input_tensor=DENSE, output_tensor=DENSE),
    lambda: Call(normal(3, 64), ints([2, 0, 0, 1]), zeros(4, 64)),
)
def take_rows(input_tensor: Tensor, dst2src_map: Tensor, output_tensor: Tensor) -> None:
    """A route that no expert here takes has no row, and gets zeros."""
    sources, count = dst2src_map[: len(output_tensor)].long(), len(input_tensor)
    absent = (sources < 0) | (sources >= count)
    rows = input_tensor.view(torch.uint8)[sources.masked_fill(absent, 0)].masked_fill(absent[:, None], 0)
    output_tensor.view(torch.uint8)[: len(rows)] = rows
