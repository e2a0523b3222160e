"""Hands vLLM the seeded weights of a speculative run."""

from __future__ import annotations

from typing import Any

import torch

from vllm_harness.inside.engine.values.seeding import seed_in_place

LOAD_FORMAT = "vllm_harness_seeded"


def spread_logits(model: Any) -> None:
    """Double the output layers. Ties are then rare, and a wrong temperature shows in fewer draws."""
    for name, weight in model.named_parameters():
        weight.data *= 2 if "lm_head" in name else 1


def register_loader(target_weights: dict[str, torch.Tensor]) -> None:
    """Add a load format in which the target gets these weights, and any draft gets seeded ones."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class SeededLoader(BaseModelLoader):  # type: ignore[misc]
        target_loaded = False

        def download_model(self, model_config: Any) -> None:
            pass

        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            seed_in_place(model)  # a target may hold the drafter's heads, which transformers lacks
            spread_logits(model)
            if not SeededLoader.target_loaded:
                model.load_weights(target_weights.items())
                SeededLoader.target_loaded = True

    register_model_loader(LOAD_FORMAT)(SeededLoader)
