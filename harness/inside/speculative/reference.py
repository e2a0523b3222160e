"""The target model in transformers, with no cache and no batching."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vllm_harness.inside.handler import Unsupported
from vllm_harness.inside.speculative.weights import seed_weights


class Reference:
    def __init__(self, config: Mapping[str, Any]) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        try:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
        except (KeyError, TypeError, ValueError):
            raise Unsupported("transformers cannot build the model, so there is no reference") from None
        seed_weights(model, "target")
        self._model = model.eval()
        self._next: dict[tuple[int, ...], torch.Tensor] = {}

    def weights(self) -> dict[str, torch.Tensor]:
        return dict(self._model.state_dict())

    def logits(self, tokens: Sequence[int]) -> torch.Tensor:
        """Row n is for the token that follows `tokens[n]`."""
        with torch.inference_mode():
            return self._model(torch.tensor([tokens]), use_cache=False).logits[0]

    def greedy(self, prefix: Sequence[int], count: int) -> tuple[list[int], float]:
        """The next tokens, and the least lead that any of them had over the runner-up."""
        tokens, lead = tuple(prefix), torch.inf
        for _ in range(count):
            if tokens not in self._next:
                self._next[tokens] = self.logits(tokens)[-1]
            values, indices = self._next[tokens].topk(2)
            tokens, lead = (*tokens, int(indices[0])), min(lead, float(values[0] - values[1]))
        return list(tokens[len(prefix) :]), lead
