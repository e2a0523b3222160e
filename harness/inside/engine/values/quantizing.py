"""Writes the reference model's weights in the formats of quantized checkpoints."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from vllm_harness.gpu.references.packed_weights import INTERLEAVED, packed
from vllm_harness.inside.engine.values.precision import to_fp8
from vllm_harness.strategies.engine.profiles import Config

_LARGEST_INPUT = 64.0  # for a static scale. Seeded activations stay far below it
# In transformers' own model, the experts of a layer are one tensor, with no last name.
_PROJECTION = re.compile(r"layers\.\d+\..*_proj\w*(\.weight)?$")
_LISTS_OF_LEFT_OUT = ("ignore", "ignored_layers", "modules_to_not_convert")


class Writer(Protocol):
    def __call__(self, weight: Tensor) -> dict[str, Tensor]:
        """Return a weight's tensors in the checkpoint, by their last names."""


@dataclass(frozen=True)
class _Floats:
    """fp8, with a scale for the whole weight, for each row, or for each square block."""

    is_static: bool
    by_row: bool = False
    block: int = 0

    def __call__(self, weight: Tensor) -> dict[str, Tensor]:
        if self.block:
            blocks = weight.float().unflatten(1, (-1, self.block)).unflatten(0, (-1, self.block))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            codes = (blocks / scales).view(weight.shape).to(torch.float8_e4m3fn)
            return {"weight": codes, "weight_scale_inv": scales[:, 0, :, 0]}
        codes, scales = (
            map(torch.stack, zip(*map(to_fp8, weight), strict=True)) if self.by_row else to_fp8(weight)
        )
        static = {"input_scale": torch.tensor(_LARGEST_INPUT / 448)} if self.is_static else {}
        return {"weight": codes, "weight_scale": scales[:, None] if self.by_row else scales} | static


class _Integers:
    """Each run of inputs has a scale and a zero point."""

    def __init__(self, method: str, bits: int, group: int) -> None:
        self._method, self._bits, self._group = method, bits, group
        self._spread = 1 if method == "awq" else 0  # how far a zero point may lie from the middle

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
        if self._method == "compressed-tensors":
            shape = torch.tensor(weight.shape)
            return {
                "weight_packed": packed(codes, self._bits),
                "weight_scale": scales.T,
                "weight_shape": shape,
            }
        if self._method == "awq":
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


class Quantizer:
    """Writes the checkpoint that a `quantization_config` describes."""

    def __init__(self, writer: Writer, left_out: Sequence[str]) -> None:
        self._writer, self._left_out = writer, left_out

    @classmethod
    def of(cls, settings: Config) -> Quantizer | None:
        """Return None if we cannot write such a checkpoint."""
        listed = (name for key in _LISTS_OF_LEFT_OUT for name in settings.get(key) or ())
        left_out = [*listed, *(name.removeprefix("-:") for name in settings.get("dynamic") or ())]
        # Patterns are each method's own, so only whole names will do.
        has_names = all(re.fullmatch(r"lm_head|model\.layers\.\d+\.[\w.]+_proj", name) for name in left_out)
        return cls(writer, left_out) if has_names and (writer := _writer_for(settings)) else None

    def _takes(self, name: str) -> bool:
        return bool(_PROJECTION.search(name)) and name.removesuffix(".weight") not in self._left_out

    def round_weights(self, model: Any) -> None:
        """Make a model into the one that its checkpoint will hold. Rounding to fp8 is error instead."""
        for name, weight in model.named_parameters():
            if isinstance(self._writer, _Integers) and self._takes(name) and weight.dim() > 1:
                weight.copy_(self._writer.rounded(weight))

    def quantize_file(self, file: Path) -> None:
        from safetensors.torch import load_file, save_file

        weights = {name: weight.clone() for name, weight in load_file(file).items()}
        for name in [name for name in weights if self._takes(name) and name.endswith(".weight")]:
            for part, tensor in self._writer(weights.pop(name)).items():
                weights[name.removesuffix("weight") + part] = tensor.contiguous()
        save_file(weights, file, {"format": "pt"})


def _writer_for(settings: Config) -> Writer | None:
    if any(
        map(
            settings.get,
            ("lm_head", "desc_act", "kv_cache_scheme", "sparsity_config", "transform_config", "scale_fmt"),
        )
    ):
        return None
    match settings:
        case {"quant_method": "gptq", "sym": True} | {"quant_method": "awq", "zero_point": True}:
            is_known = settings.get("bits") in (4, 8) and "group_size" in settings
            return (
                _Integers(settings["quant_method"], settings["bits"], settings["group_size"])
                if is_known
                else None
            )
        case {"quant_method": "fp8", "activation_scheme": scheme}:
            rows, columns = settings.get("weight_block_size") or (0, 0)
            return _Floats(scheme == "static", block=rows) if rows == columns else None
        case {"quant_method": "modelopt", "quant_algo": "FP8"}:
            return _Floats(is_static=True)
        case {"quant_method": "compressed-tensors", "config_groups": groups} if len(groups) == 1:
            return _for_compressed_tensors(settings.get("format"), *groups.values())
    return None


def _for_compressed_tensors(form: object, group: Config) -> Writer | None:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    if group.get("targets") != ["Linear"] or weights.get("symmetric") is False or weights.get("actorder"):
        return None
    match form, weights:
        case "pack-quantized", {"type": "int", "num_bits": 4 | 8 as bits} if not inputs:
            return _Integers("compressed-tensors", bits, weights.get("group_size") or -1)
        case "float-quantized", {"num_bits": 8, "strategy": "tensor" | "channel" as strategy} if inputs:
            return _Floats(not inputs.get("dynamic"), by_row=strategy == "channel")
    return None
