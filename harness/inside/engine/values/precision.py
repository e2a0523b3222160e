"""Makes transformers round as vLLM was asked to. How far that moves its result is the measure of error."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.gpu.errors import passes_on

_ATTENTION_INPUTS = re.compile(
    r"\.([qkv]_proj|q_b_proj|kv_a_layernorm|qkv_proj|query|key|value|query_key_value)$"
)
_CACHE_FORMATS = {
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_per_token_head", "int8_per_token_head"), torch.float8_e4m3fn),
    "fp8_e5m2": torch.float8_e5m2,
    "bfloat16": torch.bfloat16,
    "float16": None,
    "auto": None,
}
_OF_WEIGHTS_ALONE = re.compile("gptq|awq|pack-quantized")  # the reference has those very weights
_IN_FP8 = re.compile("^fp8|^modelopt |float-quantized")
FACTOR = 2  # what is allowed, over the reference's own widest error, as in FlashAttention's tests
_TIE = 6  # standard deviations of a router's error, within which two experts may change places


def to_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    scale = values.float().abs().max().clamp(min=1e-9) / 448
    return (values.float() / scale).to(torch.float8_e4m3fn), scale


def _through_fp8(values: Tensor) -> Tensor:
    codes, scale = to_fp8(values)
    return codes.float() * scale


def _in_tf32(values: Tensor) -> Tensor:
    return (values.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    cache: torch.dtype | None
    fp8_products: bool
    tf32: Literal["", "attention", "all"] = ""  # which products of float32 values keep only ten bits of each

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """None for a format that we cannot round to."""
        model, cache = config.model_config, config.cache_config.cache_dtype
        form = (getattr(model.hf_config, "quantization_config", None) or {}).get("format", "")
        method = f"{model.quantization} {form}" if model.quantization else ""
        method = "" if _OF_WEIGHTS_ALONE.search(method) else method
        if cache not in _CACHE_FORMATS or (method and not _IN_FP8.search(method)):
            return None
        if model.dtype != torch.float32:
            return cls(model.dtype, _CACHE_FORMATS[cache], bool(method))
        # Triton multiplies in TF32, and it computes attention, experts, recurrent layers and adapters.
        in_triton = model.is_moe or model.is_hybrid or model.is_attention_free or config.lora_config
        is_everywhere = in_triton or torch.get_float32_matmul_precision() != "highest"
        return cls(model.dtype, _CACHE_FORMATS[cache], bool(method), "all" if is_everywhere else "attention")

    def coarsened(self, exact: Any) -> Any:
        """Buffers, such as rotary frequencies, stay as they are."""
        narrow = {id(item): torch.nn.Parameter(item.to(self.dtype), False) for item in exact.parameters()}
        model = copy.deepcopy(exact, narrow)
        rounded = [module for name, module in model.named_modules() if _ATTENTION_INPUTS.search(name)]
        for module in rounded if self.cache else ():
            module.register_forward_hook(
                lambda _module, _given, result: result.to(self.cache).to(result.dtype)
            )
        return model


class Rounding(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees the exact model run, and then the coarse one, which loses every near tie between experts.

    So the tied positions are known, and what a lost tie does to later positions is part of the error.
    """

    def __init__(self, tokens: int, precision: Precision) -> None:
        super().__init__()
        self.tied = torch.zeros(tokens, dtype=torch.bool)
        self._precision, self._coarsely = precision, False
        self._exact_scores: list[Tensor] = []

    def running(self, *, coarsely: bool) -> Self:
        self._coarsely = coarsely
        return self

    @passes_on
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk) and args[0].shape[:-1].numel() == len(self.tied):
            return self._route(*args, **kwargs)
        if self._coarsely and func in (functional.linear, torch.matmul, Tensor.matmul) and not kwargs:
            wide = [item if item is None else item.float() for item in args]  # as a GPU sums
            if func is functional.linear and self._precision.fp8_products:
                wide[:2] = map(_through_fp8, wide[:2])
            if self._precision.tf32 in ("all", "attention" if func is not functional.linear else "all"):
                wide[:2] = map(_in_tf32, wide[:2])
            return func(*wide).to(args[0].dtype)
        return func(*args, **kwargs)

    def _route(self, scores: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        if dim not in (-1, scores.dim() - 1) or not largest or k >= scores.shape[-1]:
            return scores.topk(k, dim, largest, sorted)
        if not self._coarsely:
            self._exact_scores.append(scores.reshape(len(self.tied), -1).clone())
            return scores.topk(k)
        best, order = self._exact_scores.pop(0).topk(k + 1)
        errors = (scores.reshape(len(order), -1).gather(1, order) - best)[:, -2:].nan_to_num(0).abs()
        floor = best[:, -1].abs().nan_to_num(posinf=0) * torch.finfo(self._precision.dtype).eps
        # The median, since rows that lost an earlier tie are far out. It is two thirds of a deviation.
        reach = torch.maximum(_TIE * torch.maximum(1.5 * errors.median(), floor), 2 * errors.sum(1))
        near = best[:, -2] - best[:, -1] < reach
        self.tied |= near
        order[near, k - 1] = order[near, k]
        chosen = order[:, :k].reshape(*scores.shape[:-1], k)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))
