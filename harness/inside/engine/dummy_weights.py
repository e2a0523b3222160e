"""Makes vLLM's dummy weights into values that a checkpoint could hold."""

from __future__ import annotations

from typing import Any

from vllm_harness.gpu import installed
from vllm_harness.gpu.device import LARGE_BYTES
from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.patching import replace
from vllm_harness.gpu.tensors import on_host

_SCALE = 0.5  # vLLM warns of a scale of one, as of one that was never calibrated


def keep_scales_positive() -> None:
    """vLLM draws every dummy weight around zero, and then checks that a scale is above it."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    load = DummyModelLoader.load_weights

    @passes_on
    def load_weights(loader: Any, model: Any, model_config: Any) -> None:
        load(loader, model, model_config)
        for name, weight in model.named_parameters():
            has_values = weight.is_floating_point() and not weight.is_meta and weight.nbytes <= LARGE_BYTES
            if "scale" in name.rpartition(".")[2] and has_values:
                (on_host(weight.data) if installed() else weight.data).fill_(_SCALE)

    replace(DummyModelLoader, "load_weights", load_weights)
