"""The target model of a speculative run: its seeded weights, and what it would say with no speculation."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from typing import Any

import torch

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.engine.values.precision import FACTOR, Precision
from vllm_harness.inside.engine.values.reference import NoReference, Reference
from vllm_harness.inside.engine.values.seeding import seed_in_place, spread_logits
from vllm_harness.strategies.engine.profiles import Config

LOAD_FORMAT = "vllm_harness_seeded"
_SPREAD = 2
# In logits. float32 runs of one tiny model differ by about 1e-5, whatever the order of their sums.
_NEAR_TIE_IN_FLOAT32 = 1e-3
_MEASURED_TEXTS, _MEASURED_TOKENS = 8, 96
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


class SeededTarget:
    def __init__(self, model: Config, config: Any) -> None:
        self._renames = _PUBLISHED_NAMES.get(model.get("model_type", ""), {})
        self._next: dict[tuple[int, ...], torch.Tensor] = {}
        try:
            if (precision := Precision.of(config)) is None or precision.fp8_products:
                raise NoReference("we cannot round as its quantization does")
            self.reference, self.precision = Reference(model, spread=_SPREAD), precision
            self.near_tie = self._near_tie(config)
        except NoReference as reason:
            raise Unsupported(f"there is no reference: {reason}") from None

    def _near_tie(self, config: Any) -> float:
        """Return how far rounding may move one logit from another, of which each has an error of its own."""
        if config.model_config.dtype == torch.float32 and not self.precision.cache:
            return _NEAR_TIE_IN_FLOAT32
        chance, tokens = random.Random(0), range(config.model_config.get_vocab_size())
        texts = [chance.choices(tokens, k=_MEASURED_TOKENS) for _ in range(_MEASURED_TEXTS)]
        return 2 * FACTOR * self.reference.widest_error(texts, self.precision)

    def greedy(self, prefix: Sequence[int], count: int) -> tuple[list[int], float]:
        """Return the next tokens, and the least lead that any of them had over the runner-up."""
        tokens, lead = tuple(prefix), torch.inf
        for _ in range(count):
            if tokens not in self._next:
                self._next[tokens] = self.reference.logits(tokens)[-1]
            values, indices = self._next[tokens].topk(2)
            tokens, lead = (*tokens, int(indices[0])), min(lead, float(values[0] - values[1]))
        return list(tokens[len(prefix) :]), lead

    def register_loader(self) -> None:
        """Add a load format in which the target gets the reference's weights, and any draft seeded ones."""
        from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

        weights = self.reference.weights()
        for old, new in self._renames.items():
            weights = {re.sub(old, new, name): weight for name, weight in weights.items()}

        class SeededLoader(BaseModelLoader):  # type: ignore[misc]
            target_loaded = False

            def download_model(self, model_config: Any) -> None:
                pass

            def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
                seed_in_place(model)  # a target may hold the drafter's heads, which transformers lacks
                spread_logits(model, _SPREAD)
                if not SeededLoader.target_loaded:
                    model.load_weights(weights.items())
                    SeededLoader.target_loaded = True

        register_model_loader(LOAD_FORMAT)(SeededLoader)
