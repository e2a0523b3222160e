"""Functions that run one of transformers' models on tokens, and give what vLLM answers at each position."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_harness.inside.engine.values.reference import NoReference, on_the_host


def logits_head(model: Any, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, use_cache=False).logits[0].float()


def head_for(task: str, pooler: Any) -> Callable[[Any, Tensor], Tensor]:
    """For pooling, the row at each position is the answer to the text up to there."""
    if task == "generate":
        return lambda model, tokens: logits_head(model, tokens).log_softmax(1)

    def pooled(model: Any, tokens: Tensor) -> Tensor:
        states = model.base_model(input_ids=tokens).last_hidden_state[0]
        means = states.float().cumsum(0) / torch.arange(1, len(states) + 1)[:, None]
        rows = {"LAST": states, "CLS": states[:1].expand_as(states), "MEAN": means}[pooler.seq_pooling_type]
        if task == "embed":
            return torch.nn.functional.normalize(rows.float())
        scores = model.score(rows.to(states.dtype)).float()
        return scores.softmax(1) if scores.shape[1] > 1 else scores.sigmoid()

    return pooled


def image_head(folder: str, prompt: dict[str, Any], text: list[int]) -> Callable[[Any, Tensor], Tensor]:
    """Return a head for `expect` that adds the prompt's image, through transformers' processor."""
    from transformers import AutoProcessor

    with on_the_host():
        processor, image = AutoProcessor.from_pretrained(folder), prompt["multi_modal_data"]["image"]
        inputs = dict(processor(text=prompt["prompt"], images=image, return_tensors="pt"))
    shape, tokens = inputs["input_ids"].shape, inputs.pop("input_ids")[0].tolist()
    if text[: len(tokens)] != tokens:
        raise NoReference("transformers' processor makes another prompt of the image")
    for name, item in inputs.items():
        if item.shape == shape:  # one for each token, of which the answer has added some
            inputs[name] = torch.nn.functional.pad(item, (0, len(text) - len(tokens)), value="mask" in name)

    def head(model: Any, tokens: Tensor) -> Tensor:
        own = {
            name: item.to(model.dtype) if item.is_floating_point() else item for name, item in inputs.items()
        }
        return model(input_ids=tokens, use_cache=False, **own).logits[0].float().log_softmax(1)

    return head
