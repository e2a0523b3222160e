"""Finds the first layer at which vLLM parts from the reference."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_harness.gpu import installed
from vllm_harness.gpu.tensors import on_host, tensors_in
from vllm_harness.inside.errors import place_of_class

Outputs = dict[str, list[Tensor]]  # by a name such as "layers.0.mlp", in the order in which they first ran

_PART_OF_A_LAYER = re.compile(r"(?:^|\.)((?:layers?|h|blocks)\.\d+\.\w+)$")


def _parts(model: Any) -> dict[str, Any]:
    named = ((_PART_OF_A_LAYER.search(name), module) for name, module in model.named_modules())
    return {found[1]: module for found, module in named if found}


def watch_outputs(model: Any, outputs: Outputs) -> Iterator[Any]:
    """The copy is work for the GPU, so a graph makes it on each replay."""

    def keep(name: str, _module: Any, _args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given = tensors_in(result, kwargs.get("output"))
        if given and given[0].dim() > 1 and (gpu := installed()) and gpu.computes_values:
            rows = on_host(given[0])
            gpu.enqueue(lambda: outputs.setdefault(name, []).append(rows.flatten(0, -2).clone()))

    for name, module in _parts(model).items():
        yield module.register_forward_hook(functools.partial(keep, name), with_kwargs=True)


def first_to_part(seen: Outputs, exact: Outputs, coarse: Outputs, judged: Tensor, factor: float) -> str:
    """The first whose output for a judged position is in none of the batches that vLLM ran."""
    for name, (wanted, *_) in exact.items():
        if name in seen and len(wanted) == len(judged) and wanted.shape[1] == seen[name][0].shape[1]:
            allowed = factor * (wanted - coarse[name][0])[judged].norm(dim=1).max()
            rows = torch.cat(seen[name]).double().nan_to_num(1e9, 1e9, 1e9)
            if torch.cdist(wanted[judged].double(), rows).amin(1).max() > allowed:
                return name
    return ""


def place_of(model: Any, layer: str, *, in_attention: bool) -> str:
    """A finding's `where`. Attention is its backend's doing, even if an earlier stage's is out of sight."""
    module = _parts(model).get(layer, model)
    searched = [*(module.modules() if layer else ()), *(model.modules() if in_attention else ())]
    return place_of_class(type(next((item.impl for item in searched if hasattr(item, "impl")), module)))
