"""Writes a LoRA adapter for a model that is already built."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

_RANK = 8


def write_adapter(config: Any, runner: Any, number: int = 1) -> Any:
    """A request for an adapter with seeded weights, on every output projection."""
    from safetensors.torch import save_file
    from vllm.lora.request import LoRARequest

    rank, weights = min(_RANK, config.lora_config.max_lora_rank), {}
    generator = torch.Generator().manual_seed(number)
    for name, module in runner.lora_manager._adapter_manager.modules.items():
        base: Any = getattr(module, "base_layer", None)
        if type(base).__name__ == "RowParallelLinear":
            for part, shape in (("A", (rank, base.input_size)), ("B", (base.output_size, rank))):
                noise = torch.randn(shape, generator=generator, device="cpu") / (2 * shape[1] ** 0.5)
                weights[f"base_model.model.{name}.lora_{part}.weight"] = noise.to(config.model_config.dtype)
    if not weights:
        return None
    folder = Path(f"adapter-{number}")
    folder.mkdir(exist_ok=True)
    targets = sorted({name.split(".")[-3] for name in weights})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(weights, str(folder / "adapter_model.safetensors"))
    return LoRARequest(folder.name, number, str(folder.absolute()))
