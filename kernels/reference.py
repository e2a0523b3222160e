"""Attention, as plainly as it can be written. In float64 it is the reference."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_harness.kernels.problem import Sequence, alibi_slopes, sink_scores, softmax_scale
from vllm_harness.strategies.kernel.case import KernelCase, Request


class Attention(NamedTuple):
    output: Tensor  # [query, heads, output_size]
    lse: Tensor  # [query, heads]: the log of the softmax's denominator
    scores: Tensor  # [heads, query, keys]
    weights: Tensor  # [heads, query, keys]


def visible(case: KernelCase, request: Request, query: Tensor, key: Tensor) -> Tensor:
    """Whether the query at each position sees the key at each position."""
    causal = case.causal if request.causal is None else request.causal
    seen = key <= (query if causal else request.length)
    if case.chunks:
        chunk = case.window // case.chunks
        seen = seen & (query // chunk - key // chunk < case.chunks)
    elif case.window:
        seen = seen & (((query - key).abs() < case.window) | (key < request.pinned))
    for first, last in request.spans:
        inside = (first <= query) & (query <= last) & (first <= key) & (key <= last)
        seen = seen | (inside & (query - key < case.window) if case.clamp_spans else inside)
    return seen


def attend(
    case: KernelCase,
    request: Request,
    sequence: Sequence,
    dtype: torch.dtype = torch.float64,
    among: Tensor | bool = True,
) -> Attention:
    """One request's attention, with every step rounded to `dtype`. `among` can leave out keys."""
    queries = sequence.queries.to(dtype).transpose(0, 1)
    keys = sequence.keys.to(dtype).repeat_interleave(case.group, dim=1).transpose(0, 1)
    values = sequence.values.to(dtype).repeat_interleave(case.group, dim=1).transpose(0, 1)
    key_position = torch.arange(request.context + request.query, device=keys.device)
    query_position = key_position[request.context :, None]

    scores = (queries * softmax_scale(case)) @ keys.transpose(1, 2)
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if case.alibi != "none":
        distance = (query_position - key_position).abs().double()
        penalty = distance.sqrt() if case.alibi == "sqrt" else distance
        scores = scores - (alibi_slopes(case, keys.device)[:, None, None] * penalty).to(dtype)
    scores = scores.masked_fill(~(visible(case, request, query_position, key_position) & among), -torch.inf)
    if case.sinks:  # one more key, whose value is zero
        sinks = sink_scores(case, keys.device).to(dtype)[:, None, None].expand(-1, request.query, 1)
        scores = torch.cat([scores, sinks], dim=2)
        values = torch.nn.functional.pad(values, (0, 0, 0, 1))
    weights = scores.softmax(dim=2)
    return Attention((weights @ values).transpose(0, 1), scores.logsumexp(dim=2).T, scores, weights)
