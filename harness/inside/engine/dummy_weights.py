"""The weights of a model below the `run` stage: its checkpoint's outline, or else dummy ones."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from vllm_harness.gpu import installed
from vllm_harness.gpu.device import LARGE_BYTES
from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.patching import replace
from vllm_harness.gpu.tensors import on_host
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.outlines import OUTLINE

_SCALE = 0.5  # vLLM warns of a scale of one, as of one that was never calibrated
_OWN_FORMATS = (
    "auto",
    "hf",
    "safetensors",
    "mistral",
)  # those of vLLM's default loader that read safetensors


def keep_scales_positive() -> None:
    """vLLM draws every dummy weight around zero, and then checks that a scale is above it."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    load = DummyModelLoader.load_weights

    @passes_on
    def load_weights(loader: Any, model: Any, model_config: Any) -> None:
        load(loader, model, model_config)
        for scale in _scales(model):
            scale.fill_(_SCALE)

    replace(DummyModelLoader, "load_weights", load_weights)


def _scales(model: Any) -> list[Any]:
    return [
        on_host(weight.data) if installed() else weight.data
        for name, weight in model.named_parameters()
        if "scale" in name.rpartition(".")[2] and weight.is_floating_point()
        if not weight.is_meta and weight.nbytes <= LARGE_BYTES
    ]


def load_outlines(case: EngineCase, config: Any, loaded: list[str]) -> str:
    """Make vLLM's own loader read the case's outlines, and return the load format for that.

    `loaded` gets "model" or "draft" for each that it reads.
    """
    from vllm.model_executor.model_loader import default_loader, dummy_loader

    asked = str(config.load_config.load_format)
    if asked == "dummy" or not any(name.endswith(OUTLINE) for name in (*case.model_files, *case.draft_files)):
        return "dummy"
    load = default_loader.DefaultModelLoader.load_weights

    @passes_on
    def load_weights(loader: Any, model: Any, model_config: Any) -> None:
        if not any(Path(model_config.model).glob("*.safetensors")):
            dummy_loader.DummyModelLoader(loader.load_config).load_weights(model, model_config)
            return
        loaded.append("model" if model_config is config.model_config else "draft")
        load(loader, model, model_config)
        for scale in _scales(model):  # one that the checkpoint lacks keeps the mark that says so
            if not scale.float().any():
                scale.fill_(_SCALE)

    replace(default_loader.DefaultModelLoader, "load_weights", load_weights)
    return asked if asked in _OWN_FORMATS else "auto"
