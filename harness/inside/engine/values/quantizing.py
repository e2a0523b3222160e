"""Writes the reference model's weights in the formats of quantized checkpoints."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_harness.gpu.references.packed_weights import INTERLEAVED, packed
from vllm_harness.inside.engine.values.precision import to_fp8
from vllm_harness.strategies.engine.profiles import Config

Writer = Callable[[Tensor], dict[str, Tensor]]  # a weight's tensors in the checkpoint, by their last names
# In transformers' own model, the experts of a layer are one tensor, with no last name.
_PROJECTION = re.compile(r"layers\.\d+\..*_proj\w*(\.weight)?$")


class _Integers:
    """GPTQ and AWQ: each run of inputs has a scale and a zero point."""

    def __init__(self, settings: Config) -> None:
        self._bits, self._group = settings["bits"], settings["group_size"]
        self._is_awq = settings["quant_method"] == "awq"
        self._spread = 1 if self._is_awq else 0  # how far a zero point may lie from the middle

    def _parts(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the steps and the scales. Those of a weight that has been rounded are the same again."""
        groups = weight.float().unflatten(-1, (-1, weight.shape[-1] if self._group < 0 else self._group))
        most = 2 ** (self._bits - 1) - 1 - self._spread
        scales = (groups.abs().amax(-1, keepdim=True) / most).clamp(min=1e-4).bfloat16().float()
        return (groups / scales).round(), scales

    def rounded(self, weight: Tensor) -> Tensor:
        return torch.mul(*self._parts(weight)).flatten(-2)

    def __call__(self, weight: Tensor) -> dict[str, Tensor]:
        steps, scales = self._parts(weight)
        offsets = torch.arange(scales.numel()).view(scales.shape) % (2 * self._spread + 1) - self._spread
        zeros = offsets + 2 ** (self._bits - 1)
        codes, zeros, scales = (steps + zeros).flatten(1), zeros[..., 0].T, scales[..., 0].T.half()
        if self._is_awq:
            return {
                "qweight": self._in_awq_order(codes.T),
                "qzeros": self._in_awq_order(zeros),
                "scales": scales,
            }
        groups = torch.arange(codes.shape[1], dtype=torch.int32) // steps.shape[2]
        words = {"qweight": packed(codes, self._bits).T, "qzeros": packed(zeros - 1, self._bits)}
        return words | {"scales": scales, "g_idx": groups}

    def _in_awq_order(self, values: Tensor) -> Tensor:
        order = INTERLEAVED[self._bits]
        return packed(values.unflatten(1, (-1, len(order)))[..., order].flatten(1), self._bits)


def writer_for(settings: Config) -> Writer | None:
    """Return None for a `quantization_config` whose checkpoints we cannot write."""
    method, partial = (
        settings.get("quant_method"),
        ("dynamic", "lm_head", "modules_to_not_convert", "desc_act"),
    )
    if settings == {"quant_method": "fp8", "activation_scheme": "dynamic"}:
        return lambda weight: dict(zip(("weight", "weight_scale"), to_fp8(weight), strict=True))
    is_plain = (
        settings.get("bits") in (4, 8) and "group_size" in settings and not any(map(settings.get, partial))
    )
    if is_plain and settings.get({"gptq": "sym", "awq": "zero_point"}.get(str(method), "")):
        return _Integers(settings)
    return None


def round_weights(model: Any, writer: Writer) -> None:
    """Make a model into the one that its checkpoint will hold. Rounding to fp8 counts as error instead."""
    for name, weight in model.named_parameters():
        if isinstance(writer, _Integers) and _PROJECTION.search(name) and weight.dim() > 1:
            weight.copy_(writer.rounded(weight))


def quantize_file(file: Path, writer: Writer) -> None:
    from safetensors.torch import load_file, save_file

    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    for name in [name for name in weights if _PROJECTION.search(name) and name.endswith(".weight")]:
        for part, tensor in writer(weights.pop(name)).items():
            weights[name.removesuffix("weight") + part] = tensor.contiguous()
    save_file(weights, file, {"format": "pt"})
