"""Seeded weights. vLLM's dummy ones are so small that every prompt gets one answer."""

import math
import re
import zlib
from typing import Any

import torch

from vllm_harness.strategies.engine.requests import FAINT_TOKENS

_QUERIES = re.compile(r"\b(q_proj|q_b_proj|query)\.weight$")
_ROUTER = re.compile(r"\.(gate|router)\.weight$")
_SHARPNESS = 2  # attention that is spread evenly gives much the same whichever keys it sees


def seeded(name: str, like: torch.Tensor, usual: torch.Tensor | float) -> torch.Tensor:
    """Activations stay near 1. A vector stays near its `usual` value. Each fits both 16-bit formats."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(like.shape, generator=generator, device="cpu")
    if name.endswith(("A_log", ".A")):  # a recurrent head remembers some twenty tokens, or else some blocks
        decay = noise / 2 - 3
        decay[1::2] -= 4
        weight = decay if name.endswith("A_log") else -decay.exp()
    elif name.endswith("bias"):
        weight = noise / 10
    elif (sum(size > 1 for size in like.shape) < 2 and "norm" in name) or like.dim() < 2:
        weight = usual + noise / 10 + (_SHARPNESS - 1) * name.endswith("q_norm.weight")
    else:
        width = math.prod(like.shape[1:]) if like.dim() > 3 else like.shape[-1]
        weight = noise.mul_((_SHARPNESS if _QUERIES.search(name) else 1) / width**0.5)
    return weight.bfloat16()


def seed_in_place(model: Any) -> None:
    """Seed one of vLLM's models that has no checkpoint, such as a draft."""
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not weight.is_meta:
            is_scale, is_narrow = "scale" in name, weight.itemsize == 1
            weight.data.copy_(torch.ones(()) if is_scale and not is_narrow else seeded(name, weight, 1.0))


def seed_model(model: Any) -> None:
    """Seed one of transformers' models."""
    buffers = ((name, item) for name, item in model.named_buffers() if name.endswith("correction_bias"))
    for name, weight in (*model.named_parameters(), *buffers):
        if weight.is_floating_point():
            weight.copy_(seeded(name, weight, weight))
    embedding = model.get_input_embeddings().weight
    if not any(item is not None and item.weight is embedding for item in [model.get_output_embeddings()]):
        embedding *= 8  # or the first layer's output would drown which token it was
    _give_routers_a_margin(model)
    embedding[FAINT_TOKENS.start : FAINT_TOKENS.stop] /= 256


def spread_logits(model: Any, factor: int) -> None:
    """Scale the output layers. Ties are then rarer, and a wrong temperature shows in fewer draws."""
    for name, weight in model.named_parameters():
        if "lm_head" in name:
            weight.data *= factor


def _give_routers_a_margin(model: Any) -> None:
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
