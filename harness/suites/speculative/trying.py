"""The run case behind `try --upto run`."""

from __future__ import annotations

import dataclasses

from vllm_harness.errors import HarnessError
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.speculative.case import Request, RunCase

_MOST_WEIGHTS = 30_000_000
_MOST_KV_HEADS = 64  # over all layers; the interpreter takes them one at a time
# The run is eager, in float32 and on Triton attention. The stages before it have judged these flags.
_SET_BY_THE_STAGE = (
    "attention-backend",
    "attention-config",
    "compilation-config",
    "dtype",
    "enforce-eager",
    "gpu-memory-utilization",
    "kv-cache-memory-bytes",
    "load-format",
    "optimization-level",
)
_NEED_HARDWARE = ("quantization", "kv-cache-dtype", "speculative-config.kv_cache_dtype", "enable-lora")
_REQUESTS = (
    Request(prompt=18, shared=16, max_tokens=5, script=(1, 0)),
    Request(prompt=19, shared=17, max_tokens=3, arrival=1),
)


def run_case_for(case: EngineCase) -> RunCase:
    """Two short requests on the case's model and options. Raises HarnessError for what cannot run here."""
    for config in filter(None, (case.target_json, case.draft_json)):
        _check_size(config)
    for name, value in case.options.items():
        if (name.endswith("parallel-size") and value != 1) or (
            name in _NEED_HARDWARE and value not in ("auto", False)
        ):
            raise HarnessError(f"the run stage has one rank and float32 alone, so it cannot honour --{name}")
    if extras := [*case.arguments, *case.env, *(["--config"] if case.yaml else [])]:
        raise HarnessError(f"the run stage takes only plain flags, so it cannot honour {extras[0]}")
    options = {
        name: value for name, value in case.options.items() if name.split(".")[0] not in _SET_BY_THE_STAGE
    }
    options = {"enable-prefix-caching": True} | options  # as in `vllm serve`
    run = RunCase(_REQUESTS, options, case.target_json, case.draft_json or None, case.plugins)
    return dataclasses.replace(run, against_plain=run.speculates)


def _check_size(config: Config) -> None:
    if "quantization_config" in config or "num_attention_heads" not in config:
        raise HarnessError("the run stage takes only unquantized text models with attention")
    hidden, layers = config.get("hidden_size", 0), config.get("num_hidden_layers", 0)
    weights = hidden * (
        2 * config.get("vocab_size", 0) + layers * (4 * hidden + 3 * config.get("intermediate_size", 0))
    )
    heads = layers * (config.get("num_key_value_heads") or config["num_attention_heads"])
    if weights > _MOST_WEIGHTS or heads > _MOST_KV_HEADS:
        raise HarnessError(
            f"the model is too large for the run stage: about {weights:,} weights and {heads} KV heads "
            f"over its layers, where the limits are {_MOST_WEIGHTS:,} and {_MOST_KV_HEADS}; try a profile"
        )
