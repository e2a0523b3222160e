"""How much better other explanations fit some sampled tokens than the distribution that they claim."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

import torch

from vllm_harness.records.facts.speculative import Fit

_TEMPERATURE_RATIOS = (0.25, 0.5, 0.7, 1.4, 2.0, 4.0)  # the true temperature over the claimed one
_COPY_CHANCE = 0.9
_IMPOSSIBLE = -500.0  # in place of log(0), which JSON cannot hold


class Likelihoods:
    """Log likelihood ratios, by explanation. While the claim is true, each ratio has a mean of at most 1."""

    def __init__(self) -> None:
        self.draws = 0
        self.log_ratios: dict[str, float] = collections.defaultdict(float)

    def fit(self) -> Fit:
        return Fit(draws=self.draws, log_ratios=self.log_ratios)

    def add(self, logits: torch.Tensor, tokens: Sequence[int]) -> None:
        """`logits` are after temperature."""
        claimed = _log_odds(logits, tokens)
        self.draws += len(tokens)
        self.log_ratios["a uniform draw"] += -len(tokens) * math.log(logits.shape[-1]) - claimed
        for ratio in _TEMPERATURE_RATIOS:
            self.log_ratios[f"temperature x{ratio:g}"] += _log_odds(logits / ratio, tokens) - claimed

    def add_twin(self, logits: torch.Tensor, token: int, twin: int) -> None:
        """`twin` was drawn from the same logits, with noise that `token` must not share."""
        claimed = _log_odds(logits[None], [token])
        copied = _COPY_CHANCE * (token == twin) * math.exp(-claimed)
        self.log_ratios["shared noise"] += math.log(copied + 1 - _COPY_CHANCE)


def _log_odds(logits: torch.Tensor, tokens: Sequence[int]) -> float:
    odds = logits.double().log_softmax(-1)[range(len(tokens)), tokens]
    return float(odds.nan_to_num(nan=_IMPOSSIBLE).clamp(min=_IMPOSSIBLE).sum())
