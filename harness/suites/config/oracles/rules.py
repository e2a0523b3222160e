"""The `fail-open` oracles: validation accepted a case that cannot work.

A rule is for what no later stage can show. It rests on hardware, arithmetic or an invariant of the built
engine, never on a copy of vLLM's own validation.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.engine import BuildFacts, ServeFacts
from vllm_harness.records.finding import Severity, Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Oracle, Trial
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.gpus import GPUS

Rule = Callable[[Trial[EngineCase]], str | None]

_VALIDATION = "vllm/config/vllm.py:VllmConfig"
_SIXTEEN_BITS = ("float16", "bfloat16")


def was_built(outcome: Outcome) -> bool:
    """An engine that died while it served has the facts too."""
    return "attention" in outcome.facts or (outcome.verdict == "accepted" and outcome.stage != "config")


def rule(reason: str, *, where: str = _VALIDATION, severity: Severity = "outage") -> Callable[[Rule], Oracle]:
    """Makes an oracle of a function that says what is wrong with a built engine, or returns None."""

    def make(function: Rule) -> Oracle:
        @functools.wraps(function)
        def oracle(trial: Trial[EngineCase]) -> Iterator[Violation]:
            if was_built(trial.outcome) and (wrong := function(trial)):
                yield Violation(
                    "fail-open", where, function.__name__, f"{wrong}: {reason}", severity=severity
                )

        return oracle

    return make


def _built(trial: Trial[EngineCase]) -> BuildFacts:
    return facts_of(BuildFacts, trial.outcome)


@rule("nothing will ever be drafted")
def speculation_has_a_speculator(trial: Trial[EngineCase]) -> str | None:
    settings = _built(trial)["settings"]
    method = settings.get("speculative_config.method")
    drafts = settings.get("model_config.runner_type") == "generate" and not settings.get("is_mm_encoder_only")
    if method and drafts and "speculator" not in trial.outcome.chosen:
        return f"the method {method} is accepted, and the runner has no speculator"
    return None


@rule(
    "graphs are cut at attention by the compiler or by breakable capture; without either there is "
    "nothing to capture, and vLLM's pull request 54782 reports garbled output",
    where="vllm/v1/worker/gpu/cudagraph_utils.py:ModelCudaGraphManager.capture",
    severity="wrong-output",
)
def piecewise_capture_has_pieces(trial: Trial[EngineCase]) -> str | None:
    facts = _built(trial)
    # The first runner captures pieces only from inside compiled code, so without any it just runs eagerly.
    captures_itself = trial.outcome.chosen.get("runner") == "V2"
    if (
        captures_itself
        and facts["piecewise_capture"]
        and not (facts["compiled_submodule"] or facts["breakable_graphs"])
    ):
        return "piecewise capture begins for a model with nothing compiled"
    return None


@rule(
    "an unquantized cache is copied without conversion, so the same bytes are read as another number format",
    severity="wrong-output",
)
def cache_has_the_models_dtype(trial: Trial[EngineCase]) -> str | None:
    facts = _built(trial)
    dtype = facts["settings"].get("model_config.dtype")
    for layer in facts["attention"]:
        stored = layer["cache_format"]
        # Triton's cache write converts, and `compile` shows whether its kernels take the mix.
        if stored in _SIXTEEN_BITS and stored != dtype and layer["backend"] != "TRITON_ATTN":
            return f"a {dtype} model writes into a {stored} cache"
    return None


@rule("GPUs below SM80 have no bfloat16 matrix instructions")
def gpu_has_the_dtype(trial: Trial[EngineCase]) -> str | None:
    if _built(trial)["settings"].get("model_config.dtype") == "bfloat16" and GPUS[trial.case.gpu].sm < 80:
        return f"the model runs in bfloat16 on a {trial.case.gpu}"
    return None


@rule("each KV head serves a whole number of query heads")
def heads_divide(trial: Trial[EngineCase]) -> str | None:
    for layer in _built(trial)["attention"]:
        heads, kv_heads = layer["heads"], layer["kv_heads"]
        if heads is not None and kv_heads is not None and (min(heads, kv_heads) < 1 or heads % kv_heads):
            return f"a layer has {heads} query heads and {kv_heads} KV heads on one rank"
    return None


@rule(
    "the builder sizes scratch buffers by its head count, and the kernel writes past them",
    severity="wrong-output",
)
def builders_have_room_for_their_layers(trial: Trial[EngineCase]) -> str | None:
    for layer in _built(trial)["attention"]:
        if (
            layer["backend"] == "TRITON_ATTN"
            and layer["builder_heads"]
            and layer["builder_heads"] < (layer["heads"] or 0)
        ):
            heads, room = layer["heads"], layer["builder_heads"]
            return f"a layer with {heads} query heads has a metadata builder for {room}"
    return None


@rule("no request can ever be scheduled")
def budgets_admit_a_request(trial: Trial[EngineCase]) -> str | None:
    settings = _built(trial)["settings"]
    for name in (
        "scheduler_config.max_num_seqs",
        "scheduler_config.max_num_scheduled_tokens",
        "model_config.max_model_len",
    ):
        if isinstance(value := settings.get(name), int) and value < 0:
            return f"{name} is {value}"
    return None


@rule(
    "requests for it get the base model's answers",
    where="vllm/lora/model_manager.py:LoRAModelManager.activate_adapter",
    severity="wrong-output",
)
def named_adapters_take_effect(trial: Trial[EngineCase]) -> str | None:
    is_told = any(
        re.search(r"(?is)(lora|adapter).*(ignor|not be applied|no effect)", text)
        for text in trial.outcome.warnings
    )
    if trial.outcome.verdict != "accepted" or trial.case.upto in ("config", "build") or is_told:
        return None
    idle = facts_of(ServeFacts, trial.outcome)["idle_adapters"]
    return (
        f"the adapter {idle[0]} is loaded, no layer takes its weights, and nothing warns of that"
        if idle
        else None
    )


FAIL_OPEN: tuple[Oracle, ...] = (
    speculation_has_a_speculator,
    piecewise_capture_has_pieces,
    cache_has_the_models_dtype,
    gpu_has_the_dtype,
    heads_divide,
    builders_have_room_for_their_layers,
    budgets_admit_a_request,
    named_adapters_take_effect,
)
