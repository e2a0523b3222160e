"""Seeded weights, and how they reach vLLM. Its dummy ones are so small that every prompt gets one answer."""

from __future__ import annotations

import copy
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from vllm_harness.inside.engine.values.unfilled import noting_unfilled
from vllm_harness.inside.gpu.patching import replace

_QUERIES = re.compile(r"\b(q_proj|q_b_proj|query)\.weight$")
_ROUTER = re.compile(r"\.(gate|router)\.weight$")
_SHARPNESS = 2  # attention that is spread evenly gives much the same whichever keys it sees


def seeded(name: str, like: torch.Tensor, usual: torch.Tensor | float) -> torch.Tensor:
    """Activations stay near 1. A vector stays near its `usual` value. Each fits both 16-bit formats."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(like.shape, generator=generator, device="cpu")
    if name.endswith(("A_log", ".A")):  # a recurrent state remembers some twenty tokens
        weight = noise / 2 - 3 if name.endswith("A_log") else -(noise / 2 - 3).exp()
    elif name.endswith("bias"):
        weight = noise / 10
    elif (sum(size > 1 for size in like.shape) < 2 and "norm" in name) or like.dim() < 2:
        weight = usual + noise / 10 + (_SHARPNESS - 1) * name.endswith("q_norm.weight")
    else:
        width = math.prod(like.shape[1:]) if like.dim() > 3 else like.shape[-1]
        weight = noise.mul_((_SHARPNESS if _QUERIES.search(name) else 1) / width**0.5)
    return weight.bfloat16()


def give_routers_a_margin(model: Any) -> None:
    """Each token's embedding points at its experts, so that rounding seldom changes which are chosen."""
    embedding = model.get_input_embeddings().weight
    count = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    routers = [weight for name, weight in model.named_parameters() if _ROUTER.search(name)]
    shapes = {tuple(weight.shape) for weight in routers}
    if not isinstance(count, int) or len(shapes) != 1:
        return
    experts, width = routers[0].shape
    if not count < experts <= width == embedding.shape[1]:
        return
    directions = torch.linalg.qr(routers[0].T).Q.T
    for depth, router in enumerate(routers):
        router.copy_((directions.roll(depth * count, 0) / 3).bfloat16())
    chosen = (torch.arange(len(embedding))[:, None] * count + torch.arange(count)) % experts
    pull = torch.linspace(14, 20, count)[:, None] * embedding.std()
    embedding.copy_((embedding + (directions[chosen] * pull).sum(1)).bfloat16())


def load_from(checkpoint: Path | None, then: Callable[[Any], None]) -> None:
    """The target is read by vLLM's own loader, and handed to `then`. Any other model is seeded in place."""
    from vllm.model_executor.model_loader import default_loader, dummy_loader

    load = default_loader.DefaultModelLoader.load_weights
    loaded: list[Any] = []

    def passing_on_load(loader: Any, model: Any, model_config: Any) -> None:
        if checkpoint and not loaded:
            model_config = copy.copy(model_config)
            model_config.model = str(checkpoint)
            with noting_unfilled(model):
                load(loader, model, model_config)
        else:
            dummy_loader.DummyModelLoader(loader.load_config).load_weights(model, model_config)
            _seed_in_place(model)
        loaded.append(model)
        if len(loaded) == 1:
            then(model)

    replace(default_loader.DefaultModelLoader, "load_weights", passing_on_load)


def _seed_in_place(model: Any) -> None:
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not weight.is_meta:
            is_scale, is_narrow = "scale" in name, weight.itemsize == 1
            weight.data.copy_(torch.ones(()) if is_scale and not is_narrow else seeded(name, weight, 1.0))
