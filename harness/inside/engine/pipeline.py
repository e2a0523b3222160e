"""When the last pipeline stage, the only one that is built, cannot answer for the others."""

from __future__ import annotations

import traceback
from typing import Any

from vllm_harness.inside.errors import vllm_path

UNLIKE_STAGES = "the cache's layout depends on pipeline stages that are not built"


def rests_on_other_stages(config: Any, error: BaseException) -> bool:
    """For an error after the model has loaded, when vLLM lays out the cache from every stage's layers."""
    from vllm.distributed.utils import get_pp_indices

    stages = config.parallel_config.pipeline_parallel_size
    if stages == 1:
        return False
    kinds = _layer_kinds(config.model_config.hf_text_config)
    own = set(kinds[slice(*get_pp_indices(len(kinds), stages - 1, stages))])
    if own == set(kinds):
        return False
    files = (vllm_path(frame.filename) or "" for frame in traceback.extract_tb(error.__traceback__))
    # What a worker says of its own layers holds whatever the other stages have.
    return not (own and any(file.startswith("vllm/v1/worker/") for file in files))


def _layer_kinds(text_config: Any) -> list[str]:
    for spelling in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if kinds := getattr(text_config, spelling, None):
            return list(kinds)
    return ["any"] * int(getattr(text_config, "num_hidden_layers", 0))
