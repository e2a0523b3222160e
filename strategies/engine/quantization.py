"""The `quantization_config` of checkpoints whose weights the `run` stage can write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from vllm_harness.strategies.engine.profiles import Config

Choose = Callable[[Sequence[Any]], Any]  # the first choice is the simplest

_LAYER = "model.layers.0"
# What a checkpoint leaves unquantized. The parts of a layer that vLLM fuses go together.
_LEFT_OUT: tuple[tuple[str, ...], ...] = (
    (),
    tuple(f"{_LAYER}.self_attn.{part}_proj" for part in "qkv"),
    (f"{_LAYER}.mlp.down_proj",),
)


def _optional(choose: Choose, **keys: Any) -> Config:
    """Return some of these keys, each of which only states a default."""
    return {key: value for key, value in keys.items() if choose((True, False))}


def _gptq(choose: Choose, left_out: list[str]) -> Config:
    # vLLM learns of fused layers from the checkpoint's header, which is written only after it has looked.
    left_out = left_out if len(left_out) == 1 else []
    skipped: Config = {"dynamic": {f"-:{name}": {} for name in left_out}} if left_out else {}
    sizes = {"bits": choose((4, 8)), "group_size": choose((128, 32, 64, -1))}
    return {"desc_act": False, "sym": True} | sizes | skipped | _optional(choose, lm_head=False)


def _awq(choose: Choose, left_out: list[str]) -> Config:
    skipped = (
        {"modules_to_not_convert": left_out} if left_out else _optional(choose, modules_to_not_convert=None)
    )
    sizes = {"bits": 4, "group_size": choose((128, 32, 64))}
    return {"zero_point": True} | sizes | skipped | _optional(choose, version="gemm")


def _fp8(choose: Choose, left_out: list[str]) -> Config:
    scheme = choose(
        (
            {"activation_scheme": "dynamic"},
            {"activation_scheme": "static"},
            {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        )
    )
    return dict(scheme) | ({"ignored_layers": left_out} if left_out else _optional(choose, fmt="e4m3"))


def _compressed_tensors(choose: Choose, left_out: list[str]) -> Config:
    if is_integer := choose((True, False)):
        size = choose((128, 32, None))
        weights = {"type": "int", "num_bits": choose((4, 8)), "strategy": "group" if size else "channel"}
        scheme = {"weights": weights | {"group_size": size, "symmetric": True}}
    else:
        eight_bits = {"type": "float", "num_bits": 8, "symmetric": True}
        inputs = choose(({"strategy": "token", "dynamic": True}, {"strategy": "tensor", "dynamic": False}))
        weights = {"strategy": choose(("channel", "tensor"))}
        scheme = {"weights": eight_bits | weights, "input_activations": eight_bits | inputs}
    return {
        "format": "pack-quantized" if is_integer else "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
        "ignore": ["lm_head", *left_out],
    } | _optional(choose, quantization_status="compressed", kv_cache_scheme=None)


def _modelopt(_choose: Choose, left_out: list[str]) -> Config:
    return {"quant_algo": "FP8", "ignore": ["lm_head", *left_out]}


METHODS = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}


def quantization_config(method: str, choose: Choose) -> Config:
    return {"quant_method": method} | METHODS[method](choose, list(choose(_LEFT_OUT)))
