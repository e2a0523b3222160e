"""FlashInfer's sampling. The distribution is the kernel's, and the random numbers are not."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.gpu.references.layouts import Layout
from vllm_harness.gpu.references.registry import reference
from vllm_harness.gpu.references.samples import Call, normal

Limit: TypeAlias = Tensor | float  # one for each row, or one for all
_LAYOUT = Layout(follows="probs logits")
_HOW = "deterministic is_deterministic check_nan batch_invariant top_k_max out"


def _column(limit: Limit, rows: Tensor) -> Tensor:
    return torch.as_tensor(limit).expand(len(rows))[:, None]


def _in_top_k(scores: Tensor, top_k: Limit) -> Tensor:
    """Whatever ties with the last of the best is kept too."""
    last = _column(top_k, scores).long().clamp(1, scores.shape[1]) - 1
    return scores >= scores.sort(descending=True).values.gather(1, last)


def _in_top_p(probs: Tensor, top_p: Limit) -> Tensor:
    ordered = probs.sort(descending=True).values
    return _in_top_k(probs, (ordered.cumsum(1) - ordered < _column(top_p, probs)).sum(1))


def _only(probs: Tensor, kept: Tensor) -> Tensor:
    return functional.normalize(probs * kept, 1, 1)


def _draw(returned: Tensor, probs: Tensor, generator: torch.Generator) -> None:
    noise = torch.empty(probs.shape).exponential_(generator=generator).clamp(min=1e-30)
    returned.copy_((probs / noise).argmax(1))


def _sample(*limits: float, logits: bool = False) -> Callable[[], Call]:
    """Limits that leave one token make the draw certain."""

    def scores() -> Tensor:
        return normal(4, 100, dtype=torch.float32)

    return lambda: Call(scores() if logits else scores().softmax(1), *limits)


@reference("flashinfer.sampling:top_k_mask_logits", _LAYOUT, _sample(5, logits=True))
def mask_top_k(returned: Tensor, logits: Tensor, top_k: Limit) -> None:
    returned.copy_(logits.masked_fill(~_in_top_k(logits, top_k), -torch.inf))


@reference("flashinfer.sampling:top_k_renorm_probs", _LAYOUT, _sample(5), ignores=_HOW)
def keep_top_k(returned: Tensor, probs: Tensor, top_k: Limit) -> None:
    returned.copy_(_only(probs, _in_top_k(probs, top_k)))


@reference("flashinfer.sampling:top_p_renorm_probs", _LAYOUT, _sample(0.5), ignores=_HOW)
def keep_top_p(returned: Tensor, probs: Tensor, top_p: Limit) -> None:
    returned.copy_(_only(probs, _in_top_p(probs, top_p)))


@reference("flashinfer.sampling:top_k_sampling_from_probs", _LAYOUT, _sample(1), ignores=_HOW)
@reference("flashinfer.sampling:top_p_sampling_from_probs", _LAYOUT, _sample(0.001), ignores=_HOW)
@reference("flashinfer.sampling:top_k_top_p_sampling_from_probs", _LAYOUT, _sample(5, 0.001), ignores=_HOW)
@reference(
    "flashinfer.sampling:top_k_top_p_sampling_from_logits",
    _LAYOUT,
    _sample(5, 0.001, logits=True),
    ignores=_HOW,
)
def draw(
    returned: Tensor,
    generator: torch.Generator,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    top_k: Limit | None = None,
    top_p: Limit | None = None,
) -> None:
    """Top-p is applied to what top-k leaves."""
    kept = probs if logits is None else logits.float().softmax(1)
    assert kept is not None
    kept = kept if top_k is None else _only(kept, _in_top_k(kept, top_k))
    _draw(returned, kept if top_p is None else kept * _in_top_p(kept, top_p), generator)
