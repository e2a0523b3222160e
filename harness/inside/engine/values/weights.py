"""How seeded weights reach vLLM."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_harness.gpu.errors import Unsupported, passes_on
from vllm_harness.gpu.patching import replace
from vllm_harness.inside.engine.values.seeding import seed_in_place
from vllm_harness.inside.engine.values.unfilled import noting_unfilled

_MOST_SEEDED = 1_000_000_000


def load_from(checkpoint: Path | None, then: Callable[[Any], None]) -> None:
    """The target is read by vLLM's own loader, and handed to `then`. Any other model is seeded in place."""
    from vllm.model_executor.model_loader import default_loader, dummy_loader

    load = default_loader.DefaultModelLoader.load_weights
    loaded: list[Any] = []

    @passes_on
    def load_weights(loader: Any, model: Any, model_config: Any) -> None:
        if checkpoint and not loaded:
            model_config = copy.copy(model_config)
            model_config.model = str(checkpoint)
            _load_checkpoint(load, loader, model, model_config)
        else:
            if sum(weight.numel() for weight in model.parameters()) > _MOST_SEEDED:
                raise Unsupported(f"the run stage seeds models of up to {_MOST_SEEDED:,} weights")
            dummy_loader.DummyModelLoader(loader.load_config).load_weights(model, model_config)
            seed_in_place(model)
        loaded.append(model)
        if len(loaded) == 1:
            then(model)

    replace(default_loader.DefaultModelLoader, "load_weights", load_weights)


@passes_on
def _load_checkpoint(load: Callable[..., None], loader: Any, model: Any, model_config: Any) -> None:
    with noting_unfilled(model):
        load(loader, model, model_config)


def is_about_the_checkpoint(error: BaseException) -> bool:
    """We wrote the checkpoint, so an error in loading it is no refusal of the user's input."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is _load_checkpoint.__code__ for frame, _ in frames)
