"""The engine cases that `check` runs. Nothing here is random, so one new flag adds cases and changes none."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from importlib import resources

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import (
    BACKEND,
    CACHE_DTYPE,
    DCP,
    DRAFT_VARIATIONS,
    FACTORS,
    MODEL_VARIATIONS,
    PCP,
    TP,
    WIDEST,
    Change,
    changed,
    factors_of,
    speculation,
    variations_of,
)
from vllm_harness.strategies.engine.option_context import context_for
from vllm_harness.strategies.engine.option_space import Option, OptionSpace
from vllm_harness.strategies.engine.profiles import METHOD_DRAFTS, MTP_TARGETS
from vllm_harness.strategies.gpus import CHECKED_GPUS

_LONG = 1 << 17  # tokens
_VALUES_EACH = 4  # of a number; every member of a choice is tried


def _stored(name: str) -> list[str]:
    return (resources.files(__package__) / name).read_text().splitlines()


def covering_rows() -> list[dict[str, str]]:
    """Rows of level names in which every pair of levels of FACTORS meets."""
    return [json.loads(line) for line in _stored("pairs.jsonl")]


def covering_cases(base: EngineCase) -> Iterator[EngineCase]:
    for row in covering_rows():
        yield changed(base, *(FACTORS[factor][level] for factor, level in row.items())).replace(upto="serve")


def single_changes(base: EngineCase, space: OptionSpace) -> Iterator[EngineCase]:
    """Each level by itself, served: in a row of the covering array, one refusal hides all the rest."""
    yield base.replace(upto="serve")
    for factor in FACTORS.values():
        for change in list(factor.values())[1:]:
            if "model" not in change.fields or base.model == "dense":
                yield changed(base, change).replace(upto="serve")
    for levels in factors_of(space).values():
        yield from (changed(base, change).replace(upto="serve") for change in levels if change.env)


def traced_models(base: EngineCase) -> Iterator[EngineCase]:
    """Dynamo takes too long to trace every case, and what it refuses lies in the model's code."""
    models = list(FACTORS["model"].values()) if base.model == "dense" else [Change()]
    yield from (changed(base, model).replace(upto="serve", traced=True) for model in models)


def largest_steps(base: EngineCase) -> Iterator[EngineCase]:
    """A whole long prompt in one step, on Triton's kernels, whose offsets may have only 32 bits."""
    options = {"max-num-batched-tokens": _LONG, "max-num-seqs": 4, "enforce-eager": True}
    own: dict[str, Options] = {
        "dense": {BACKEND: "TRITON_ATTN", "enable-lora": True},
        "moe": {"moe-backend": "triton"},
        "hybrid": {"gdn-prefill-backend": "triton"},
    }
    for model, widths in WIDEST.items() if base.model == "dense" else ():
        sized = base.replace(model=model, model_config=widths | {"max_position_embeddings": _LONG})
        yield sized.with_options(options | own.get(model, {})).replace(upto="serve")


def own_heads(base: EngineCase, space: OptionSpace) -> Iterator[EngineCase]:
    """Each target that comes with an MTP head, on each runner."""
    models = [*({"model": name} for name in MTP_TARGETS), {"model": "assisted", "draft": "assisted-draft"}]
    for fields, runner in itertools.product(
        models if base.model == "dense" else (), factors_of(space)["runner"]
    ):
        yield changed(base, speculation("mtp"), Change(fields=fields), runner).replace(upto="serve")


def other_drafts(base: EngineCase) -> Iterator[EngineCase]:
    """Each method's draft, unlike its target in one way."""
    for method, config in itertools.product(METHOD_DRAFTS, DRAFT_VARIATIONS):
        if METHOD_DRAFTS[method]:
            yield changed(base, speculation(method), Change(draft_config=config)).replace(upto="serve")


def target_levels(base: EngineCase, space: OptionSpace) -> Iterator[EngineCase]:
    """The backends and cache dtypes that FACTORS lacks, served, since `config` lets nearly all through."""
    models = [base, base.replace(model="mla")] if base.model == "dense" else [base]
    levels = factors_of(space)
    for factor in ("backend", "cache"):
        for model, change in itertools.product(models, levels[factor][len(FACTORS[factor]) :]):
            yield changed(model, change).replace(upto="serve")


def config_pairs(base: EngineCase, space: OptionSpace) -> Iterator[EngineCase]:
    """Each pair of levels by itself, through `config`, where that is cheap."""
    skipped = ("gpu",) if base.model == "dense" else ("gpu", "model")
    levels = [list(factor.values())[1:] for name, factor in FACTORS.items() if name not in skipped]
    levels.append(factors_of(space)["runner"][1:])
    for first, second in itertools.combinations(levels, 2):
        yield from (changed(base, *pair).replace(upto="config") for pair in itertools.product(first, second))
    for model in FACTORS["model"].values() if base.model == "dense" else [Change()]:
        for change in list(FACTORS["speculation"].values())[1:]:
            case = changed(base, model, change).replace(upto="config")
            yield from map(case.without_option, change.options)  # left for vLLM to infer
    for config in variations_of(base.model):
        for change in (*FACTORS["layout"].values(), *FACTORS["speculation"].values()):
            yield changed(base, Change(model_config=config), change).replace(upto="config")
    # Parallel sizes meet head counts in arithmetic that no pair of levels spans.
    for sizes in itertools.product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2)):
        for config in MODEL_VARIATIONS["heads"] if base.model == "dense" else [{}]:
            layout = {name: size for name, size in zip((TP, DCP, PCP), sizes, strict=True) if size > 1}
            yield changed(base, Change(layout, model_config=config)).replace(upto="config")


def triton_grid(base: EngineCase) -> Iterator[EngineCase]:
    """Each Triton backend on each GPU, with a plain and a quantized cache."""
    pairs = [("dense", "TRITON_ATTN"), ("mla", "TRITON_MLA")]
    if base.model != "dense":
        pairs = [(base.model, "TRITON_MLA" if "kv_lora_rank" in base.target_json else "TRITON_ATTN")]
    for gpu, (model, backend), cache in itertools.product(CHECKED_GPUS, pairs, ("auto", "fp8")):
        # float16, because every GPU has it.
        options = {BACKEND: backend, CACHE_DTYPE: cache, "dtype": "float16"}
        yield base.with_options(options).replace(gpu=gpu, model=model, upto="serve")


def in_context(base: EngineCase, option: Option) -> EngineCase:
    context = context_for(option.name)
    if base.model != "dense":
        context = [
            Change(change.options, fields={**change.fields, "model": base.model}) for change in context
        ]
    return changed(base, *context).replace(upto="config")


def option_cases(base: EngineCase, space: OptionSpace) -> Iterator[EngineCase]:
    """Each option's own values and bounds, and its first value through YAML and Python."""
    for option in space.options:
        context = in_context(base, option)
        numeric = option.is_variable or all(isinstance(value, int | float) for value in option.values)
        for value in (
            *option.values[: _VALUES_EACH if numeric else None],
            *option.edges,
            *option.oddities[:1],
        ):
            yield changed(context, Change.setting(option, value))
        if option.values and not option.is_variable:
            first = context.with_options({option.name: option.values[0]})
            yield from (first.replace(via="yaml"), first.replace(via="python"))
            if option.default is not None and option.name not in context.options:
                yield context.replace(defaults={option.name: option.default})


def guard_cases(base: EngineCase) -> Iterator[EngineCase]:
    """Small cases that searches found to reach the guards that the others miss."""
    for line in _stored("guards.jsonl"):
        yield EngineCase.from_json(json.loads(line)).replace(plugins=base.plugins)
