"""LoRA adapters: those that we write for a model that is already built, and those that a command names."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from vllm_harness.gpu.errors import passes_on
from vllm_harness.inside.engine.front_end import FrontEnd

_RANK = 8
# By an adapter's number, its rank and the last names of its layers. Any other is on the output projections.
_KINDS = {3: (4, r"[qkvo]_proj|(gate|up|down)_proj"), 4: (16, r"[qv]_proj"), 5: (8, "embed_tokens|lm_head")}
_FIRST_NAMED = 100  # the number of the first adapter that a command names

Shapes = dict[str, tuple[int, int]]  # of each linear layer, by its name in a checkpoint: inputs and outputs


def write_adapter(config: Any, runner: Any, number: int = 1) -> Any:
    """Return a request for an adapter with seeded weights, or None if the model has no layer for it."""
    from vllm.lora.request import LoRARequest

    rank, pattern = _KINDS.get(number, (_RANK, ""))
    rank, shapes = min(rank, config.lora_config.max_lora_rank), Shapes()
    for name, module in runner.lora_manager._adapter_manager.modules.items():
        base = runner.get_model().lm_head if name == "lm_head" else getattr(module, "base_layer", None)
        if pattern or type(base).__name__ == "RowParallelLinear":
            parts = _parts(runner.get_model(), name, base)
            shapes |= {
                part: shape for part, shape in parts if re.fullmatch(pattern or ".*", part.split(".")[-1])
            }
    if not shapes:
        return None
    folder = Path(f"adapter-{number}")
    targets = sorted({name.split(".")[-1] for name in shapes})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
    _write(folder, settings, shapes, config.model_config.dtype, number)
    return LoRARequest(folder.name, number, str(folder.absolute()))


def _parts(model: Any, name: str, layer: Any) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield the layers of a checkpoint that one linear layer or embedding of vLLM's stands for."""
    from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear, QKVParallelLinear
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    if isinstance(layer, VocabParallelEmbedding):
        sizes = [layer.org_vocab_size, layer.embedding_dim]
        yield name, (sizes[1], sizes[0]) if name.endswith("lm_head") else (sizes[0], sizes[1])
    if not isinstance(layer, LinearBase):
        return
    stem, _, last = name.rpartition(".")
    names, sizes = getattr(model, "packed_modules_mapping", {}).get(last, [last]), [layer.output_size]
    if isinstance(layer, QKVParallelLinear) and len(names) == 3:
        sizes = [
            layer.head_size * heads for heads in (layer.total_num_heads, *[layer.total_num_kv_heads] * 2)
        ]
    elif isinstance(layer, MergedColumnParallelLinear) and len(names) > 1:
        sizes = layer.output_sizes
    for part, size in zip(names, sizes, strict=True) if len(names) == len(sizes) else ():
        yield f"{stem}.{part}".lstrip("."), (layer.input_size, size)


def _write(folder: Path, settings: dict[str, Any], shapes: Shapes, dtype: torch.dtype, seed: int) -> None:
    from safetensors.torch import save_file

    generator, rank, weights = torch.Generator().manual_seed(seed), settings["r"], {}
    for name, (inputs, outputs) in shapes.items():
        for part, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            noise = torch.randn(shape, generator=generator, device="cpu") / (2 * shape[1] ** 0.5)
            is_embedding = name.endswith("embed_tokens")
            noise *= shape[1] ** 0.5 if is_embedding and part == "A" else 1  # a token picks one column
            key = f"lora_embedding_{part}" if is_embedding else f"lora_{part}.weight"
            weights[f"base_model.model.{name}.{key}"] = noise.to(dtype)
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(weights, str(folder / "adapter_model.safetensors"))


def load_named_adapters(front: FrontEnd, modules: Sequence[Any]) -> tuple[list[Any], list[str]]:
    """Load those of --lora-modules, as the server does. Return them, and the names of the idle ones."""
    from vllm.lora.request import LoRARequest

    runner, loaded, idle = front.core.model_executor.runner, [], []
    filled: list[object] = []
    for module in runner.lora_manager._adapter_manager.modules.values() if modules else ():
        module.set_lora = _counted(module.set_lora, filled)
    for number, module in enumerate(modules, _FIRST_NAMED):
        if folder := _with_weights(Path(module.path), front.config, runner.get_model(), number):
            filled.clear()
            front.llm.add_lora(request := LoRARequest(module.name, number, str(folder.absolute())))
            loaded.append(request)
            # With several stages, its layers may all be on another.
            idle += [module.name] * (not filled and front.config.parallel_config.pipeline_parallel_size == 1)
    return loaded, idle


def _counted(set_lora: Any, calls: list[object]) -> Any:
    @passes_on
    def count_and_set(*args: Any, **kwargs: Any) -> Any:
        calls.append(set_lora)
        return set_lora(*args, **kwargs)

    return count_and_set


def _with_weights(folder: Path, config: Any, model: Any, number: int) -> Path | None:
    """An adapter that came without weights gets some, for the linear layers that its config names."""
    if any(folder.glob("*.safetensors")):
        return folder
    try:
        settings = json.loads((folder / "adapter_config.json").read_bytes())
        targets, settings["r"] = settings["target_modules"], int(settings["r"])
        pattern = re.compile(
            targets if isinstance(targets, str) else rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
        )
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, re.error):
        return folder  # it is for vLLM to say what is wrong with it
    layers = (_parts(model, name.removesuffix(".base_layer"), layer) for name, layer in model.named_modules())
    if shapes := {name: shape for parts in layers for name, shape in parts if pattern.fullmatch(name)}:
        _write(made_up := Path(f"adapter-{number}"), settings, shapes, config.model_config.dtype, number)
        return made_up
    return None
