"""The target model in transformers, with no cache and no batching."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.engine.values.precision import FACTOR, Precision
from vllm_harness.inside.engine.values.reference import NoReference, on_the_host, settings_and_class
from vllm_harness.inside.speculative.weights import seed_weights

# In logits. float32 runs of one tiny model differ by about 1e-5, whatever the order of their sums.
_NEAR_TIE_IN_FLOAT32 = 1e-3
_MEASURED_TOKENS = 96
# Where transformers has other names for weights than the checkpoints that vLLM reads.
_PUBLISHED_NAMES = {
    "hy_v4": {
        r"self_attn\.gate_proj": "self_attn.linear_gate",
        r"\.sinks": ".learnable_sink_param",
        r"\.attn_hc\.": ".hc_attn_layer.hc_pre.hc_",
        r"\.ffn_hc\.": ".hc_mlp_layer.hc_pre.hc_",
        r"\.hc_head\.hc_": ".hc_head.hc_head_",
    }
}


class Reference:
    def __init__(self, model: Mapping[str, Any], config: Any) -> None:
        from transformers import AutoModelForCausalLM

        try:
            with on_the_host():
                settings, kind = settings_and_class(dict(model))
                make = kind._from_config if kind else AutoModelForCausalLM.from_config
                built = make(settings, dtype=torch.float32)
                seed_weights(built, "target")
                self._model = built.eval()
                self.near_tie = self._near_tie(config)
        except NoReference as reason:
            raise Unsupported(f"there is no reference: {reason}") from None
        self._next: dict[tuple[int, ...], torch.Tensor] = {}

    def _near_tie(self, config: Any) -> float:
        """How far rounding may move one logit from another, of which each has an error of its own."""
        if (precision := Precision.of(config)) is None or precision.fp8_products:
            raise NoReference("we cannot round as its quantization does")
        if config.model_config.dtype == torch.float32 and not precision.cache:
            return _NEAR_TIE_IN_FLOAT32
        shape, chance = (8, _MEASURED_TOKENS), torch.Generator().manual_seed(0)
        texts = torch.randint(self._model.config.vocab_size, shape, generator=chance)
        exact, coarse = (
            model(texts, use_cache=False).logits for model in (self._model, precision.coarsened(self._model))
        )
        return 2 * FACTOR * float((exact - coarse).abs().max())

    def weights(self) -> dict[str, torch.Tensor]:
        weights = dict(self._model.state_dict())
        for old, new in _PUBLISHED_NAMES.get(self._model.config.model_type, {}).items():
            weights = {re.sub(old, new, name): weight for name, weight in weights.items()}
        return weights

    def logits(self, tokens: Sequence[int]) -> torch.Tensor:
        """Row n is for the token that follows `tokens[n]`."""
        with on_the_host():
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
