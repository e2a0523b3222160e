"""Hypothesis strategies that vary an architecture's config, and how it is served."""

from __future__ import annotations

from collections.abc import Sequence

from hypothesis import strategies as st

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.models.case import Architecture, ModelCase
from vllm_harness.strategies.models.deriving import compared_case, derived_case
from vllm_harness.strategies.models.variants import switched, woken

_CHANGES: dict[str, list[Options]] = {
    "parallel": [
        {"tensor-parallel-size": 2},
        {"tensor-parallel-size": 4},
        {"tensor-parallel-size": 2, "enable-expert-parallel": True},
        {"pipeline-parallel-size": 2},
    ],
    "adapters": [{"enable-lora": True}],
    "weights": [{"quantization": "fp8"}, {"dtype": "float16"}],
    "cache": [{"kv-cache-dtype": "fp8"}, {"enable-prefix-caching": False}],
    "speculation": [{"speculative-config.method": "ngram", "speculative-config.num_speculative_tokens": 3}],
    "input": [{"enable-prompt-embeds": True}],
    "graphs": [{"enforce-eager": True}],
}


@st.composite
def model_cases(draw: st.DrawFn, *, architectures: Sequence[Architecture]) -> ModelCase:
    """One of them, at its published widths, with a few options."""
    architecture = draw(st.sampled_from(architectures))
    options: Options = {}
    for topic in draw(st.lists(st.sampled_from(sorted(_CHANGES)), min_size=1, max_size=3, unique=True)):
        options |= draw(st.sampled_from(_CHANGES[topic]))
    stages = options.get("pipeline-parallel-size", 1)
    return derived_case(architecture, narrow=False, stages=stages).with_options(options)


@st.composite
def model_variants(draw: st.DrawFn, *, architectures: Sequence[Architecture]) -> ModelCase:
    """One of them, with up to two keys of its config.json changed. It is compared if it can be."""
    architecture = draw(st.sampled_from(architectures))
    case = compared_case(architecture) or derived_case(architecture)
    if not (changes := woken(case.model_config) | switched(case.model_config)):
        return case
    keys = draw(st.lists(st.sampled_from(sorted(changes)), min_size=1, max_size=2, unique=True))
    return case.with_config({key: changes[key] for key in sorted(keys)})
