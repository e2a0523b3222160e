"""How much better other explanations fit some sampled tokens than the distribution that they claim."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch

# The true temperature over the claimed one. The last stands for a draw that ignores the logits.
_TEMPERATURE_RATIOS = (0.25, 0.5, 0.7, 1.4, 2.0, 4.0, 100.0)
_COPY_CHANCE = 0.9
_IMPOSSIBLE = -1e4  # in place of log(0), which JSON cannot hold


class Likelihoods:
    """Log likelihood ratios, by explanation. While the claim is true, each ratio has a mean of at most 1."""

    def __init__(self) -> None:
        self.draws = 0
        self.log_ratios: dict[str, float] = collections.defaultdict(float)

    def add(self, logits: torch.Tensor, tokens: Sequence[int], twins: Sequence[int] = ()) -> None:
        """`logits` are after temperature. `twins` were drawn from them with noise that the tokens must not share."""
        logits = logits.double().nan_to_num(nan=_IMPOSSIBLE, neginf=_IMPOSSIBLE)
        chosen = torch.tensor(tokens)[:, None]
        claimed = logits.log_softmax(-1).gather(1, chosen)[:, 0]
        self.draws += len(tokens)
        for ratio in _TEMPERATURE_RATIOS:
            other = (logits / ratio).log_softmax(-1).gather(1, chosen)[:, 0]
            self.log_ratios[f"temperature x{ratio:g}"] += float((other - claimed).sum())
        if twins:
            copied = _COPY_CHANCE * (chosen[:, 0] == torch.tensor(twins)) + (1 - _COPY_CHANCE) * claimed.exp()
            self.log_ratios["shared noise"] += float((copied.log().clamp(min=_IMPOSSIBLE) - claimed).sum())
