"""Seeded weights. vLLM's dummy ones are so small that every prompt gets the same answer."""

from __future__ import annotations

import zlib
from typing import Any

import torch

LOAD_FORMAT = "vllm_harness_seeded"


def seed_weights(model: torch.nn.Module, salt: str) -> None:
    """Scaled so that activations stay near 1, and logits spread enough to make ties rare."""
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        generator = torch.Generator().manual_seed(zlib.crc32(f"{salt}/{name}".encode()))
        noise = torch.randn(weight.shape, generator=generator, device="cpu")
        if weight.dim() < 2:
            noise = noise / 10 + ("norm" in name and not name.endswith("bias"))
        elif "embed" not in name:
            noise *= (2 if "lm_head" in name else 1) / weight.shape[-1] ** 0.5
        weight.data.copy_(noise)


def register_loader(target_weights: dict[str, torch.Tensor]) -> None:
    """Add a load format in which the target gets these weights, and any draft gets seeded ones."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class SeededLoader(BaseModelLoader):  # type: ignore[misc]
        target_loaded = False

        def download_model(self, model_config: Any) -> None:
            pass

        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            seed_weights(model, "draft")  # a target may hold the drafter's heads, which transformers lacks
            if not SeededLoader.target_loaded:
                model.load_weights(target_weights.items())
                SeededLoader.target_loaded = True

    register_model_loader(LOAD_FORMAT)(SeededLoader)
