"""Attention itself; torch's fused kernels, sparse FlashMLA, and the merging of partial results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_harness.gpu.references.layouts import (
    ROWS,
    Layout,
    rows_like,
)
from vllm_harness.gpu.references.quantized import narrowed
from vllm_harness.gpu.references.registry import NoReference, as_read_in, first, reference
from vllm_harness.gpu.references.samples import Call, ints, normal, zeros

_MOST_SCORES = 1 << 24  # at a time


class Scoring(NamedTuple):
    """How queries see keys. The last query lines up with the last key, and a bound of -1 is none."""

    scale: float
    left: int = -1
    right: int = -1
    softcap: float = 0.0
    sinks: Tensor | None = None
    slopes: Tensor | None = None  # of ALiBi, for each head

    def first_key(self, queries: int, keys: int) -> int:
        """Pages that lie before the window may have been given to another request, and are not read."""
        return max(0, keys - queries - self.left) if self.left >= 0 else 0


def attend(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return one sequence's output and log-sum-exp, in float32. Tensors are [token, head, element].

    The log-sum-exp is [head, token], and -inf for a query that sees nothing. `bias` is [head, query, key].
    """
    count, heads, _ = q.shape
    keys, values = k.float().permute(1, 2, 0), v.float().transpose(0, 1)
    out, totals = torch.empty(count, heads, v.shape[2]), torch.empty(heads, count)
    for start in range(0, count, step := max(1, _MOST_SCORES // (heads * len(k) + 1))):
        part = slice(start, end := min(count, start + step))
        grouped = q[part].float().transpose(0, 1).reshape(len(keys), -1, q.shape[2])
        scores = (grouped @ keys).view(heads, end - start, len(k)).mul_(scoring.scale)
        scores = scoring.softcap * (scores / scoring.softcap).tanh() if scoring.softcap > 0 else scores
        behind = torch.arange(start, end)[:, None] + (len(k) - count) - torch.arange(len(k))
        if bias is not None:
            scores += bias[:, part]
        if scoring.slopes is not None:
            scores -= scoring.slopes[:, None, None] * behind.abs()
        if scoring.right >= 0:
            scores.masked_fill_(behind < -scoring.right, -torch.inf)
        if scoring.left >= 0:
            scores.masked_fill_(behind > scoring.left, -torch.inf)
        total = scores.logsumexp(2)
        totals[:, part] = total = (
            total if scoring.sinks is None else total.logaddexp(scoring.sinks.float()[:, None])
        )
        weights = scores.sub_(total.nan_to_num(torch.nan, neginf=0)[..., None]).exp_()
        mixed = weights.view(len(keys), grouped.shape[1], len(k)) @ values
        out[part] = mixed.view(heads, end - start, -1).transpose(0, 1)
    return out, totals


def _torch_sample(*more: Any) -> Callable[[], Call]:
    return lambda: Call(normal(2, 4, 32, 64), normal(2, 4, 32, 64), normal(2, 4, 32, 64), *more)


_TORCHS = Layout(follows="query key value attn_bias")


@reference("aten::_scaled_dot_product_flash_attention", _TORCHS, _torch_sample(0.0, True), compared=first(2))
@reference(
    "aten::_scaled_dot_product_efficient_attention",
    _TORCHS,
    _torch_sample(None, True, 0.0, True),
    ignores="compute_log_sumexp",
    compared=first(2),
)
def torchs_attention(
    returned: list[Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    attn_bias: Tensor | None = None,
) -> None:
    """Tensors are [sequence, head, token, element]. The causal mask lines the first query and key up."""
    if dropout_p:
        raise NoReference("dropout")
    shape, (out, lse) = (*query.shape[:3], key.shape[2]), returned[:2]
    scoring = Scoring(query.shape[3] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.full(shape[2:], -torch.inf).triu(1)
        attn_bias = mask if attn_bias is None else attn_bias + mask
    for at in range(len(query)):
        q, k, v = (item[at].transpose(0, 1) for item in (query, key, value))
        rows, totals = attend(q, k, v, scoring, None if attn_bias is None else attn_bias.expand(shape)[at])
        out[at] = rows.transpose(0, 1)
        if lse.numel():
            lse[at, :, : shape[2]] = totals


@reference(
    "_flashmla_C::sparse_prefill_fwd",
    Layout(follows="q kv indices"),
    lambda: Call(
        normal(2, 64, 576), normal(200, 1, 576), ints([[[*range(128)]]] * 2), 0.04, 512, None, None, None
    ),
    ignores="out_",
    compared=first(1),
)
def sparse_latent_attention(
    returned: list[Tensor],
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int,
    attn_sink: Tensor | None,
    topk_length: Tensor | None,
) -> None:
    """Each query has a list of rows. The sink takes a share of the output, but not of the sums."""
    out, largest, totals = returned
    for at, listed in enumerate(indices[:, 0]):
        listed = listed if topk_length is None else listed[: int(topk_length[at])]
        rows = kv[listed[(listed >= 0) & (listed < len(kv))].long(), 0].float()
        scores = q[at].float() @ rows.T * sm_scale
        totals[at] = total = scores.logsumexp(1)
        largest[at] = scores.amax(1) if len(rows) else -torch.inf
        total = total if attn_sink is None else total.logaddexp(attn_sink)
        out[at] = (scores - total[:, None]).exp() @ rows[:, :d_v]


def _merge_sample() -> Call:
    parts = (item for _ in range(2) for item in (normal(5, 4, 64), normal(4, 5, dtype=torch.float32)))
    return Call(zeros(5, 4, 64), zeros(4, 5, dtype=torch.float32), *parts, 3)


@reference(
    "_C::merge_attn_states",
    Layout(
        "0.36.0",
        follows="output_lse prefix_lse suffix_lse",
        output=ROWS,
        prefix_output=ROWS,
        suffix_output=rows_like("prefix_output"),
    ),
    _merge_sample,
)
def merge(
    output: Tensor,
    output_lse: Tensor | None,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """A NaN in a part whose weight is zero still reaches the result, as it does in the kernel."""
    count = len(output)
    totals = torch.stack([prefix_lse[:, :count], suffix_lse[:, :count]])
    totals = totals.masked_fill(totals.isinf(), -torch.inf)
    total, weights = totals.logsumexp(0), totals.softmax(0).mT[..., None]
    parts = torch.stack([prefix_output[:count], suffix_output[:count]]).float()
    merged = torch.where(total.T[..., None].isinf(), parts[0], (parts * weights).sum(0))
    rest = slice(count if prefill_tokens_with_context is None else prefill_tokens_with_context, count)
    if (~parts.isfinite() & (weights == 0))[:, : rest.start].any():
        as_read_in("0.36.0", "a NaN whose weight is zero, which its kernel keeps")
    merged[rest], total[:, rest] = parts[1, rest], suffix_lse[:, rest]
    output.copy_(merged if output_scale is None else narrowed(merged / output_scale, output.dtype))
    if output_lse is not None:
        output_lse[:, :count] = total
