"""From an architecture to a case that serves it."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.models import drafts
from vllm_harness.strategies.models.case import Architecture, ModelCase
from vllm_harness.strategies.models.overrides import OVERRIDES, override_of
from vllm_harness.strategies.models.overrides.override import merged
from vllm_harness.strategies.models.overrides.text import DECODER, USUAL
from vllm_harness.strategies.models.own_class import with_own_class
from vllm_harness.strategies.models.sizes import has_towers, shallow
from vllm_harness.strategies.models.variants import woken
from vllm_harness.strategies.models.widths import narrowed, with_narrow_text

_CONTEXT, _SHORT_CONTEXT = 4096, 256


def obstacle(architecture: Architecture) -> str | None:
    """Why there is no case for it."""
    if architecture.kind == "draft" and not drafts.method_of(architecture.name):
        return "its name does not tell by which method it drafts"
    if architecture.problem:
        return f"its config class has no defaults: {architecture.problem}"
    if architecture.kind == "multimodal" and not architecture.defaults and architecture.name not in OVERRIDES:
        return "its config class and its processor come with its checkpoints"
    return None


def derived_case(architecture: Architecture, *, narrow: bool = True, stages: int = 1) -> ModelCase:
    """Unless `narrow`, every width is the config class's own, so that options meet a real model's sizes."""
    name, draft = architecture.host or architecture.name, architecture.name * bool(architecture.host)
    override, own = override_of(name, architecture.like), override_of(draft)
    config = merged(
        _with_towers_that_fit(architecture.defaults) or _without_a_class(architecture), override.config
    )
    if draft:
        config = merged(drafts.with_room_for(draft, config), own.config)
        stages *= drafts.least_layers(draft) // 2
    config = shallow(config, keeps_token_ids=has_towers(config), narrow=narrow, stages=stages)
    config = merged(config, override.exactly) | {"architectures": [name]}
    config["dtype"] = config.get("dtype") or "bfloat16"
    options: Options = {"max-num-seqs": 8}
    if not has_towers(config) and min(_contexts(config), default=0) > _CONTEXT:
        options["max-model-len"] = _CONTEXT
    if override.own_class:
        config, options["trust-remote-code"] = with_own_class(config, override.own_class), True
    options |= override.options | own.options
    case = ModelCase(
        name,
        config,
        options=options,
        needed=tuple(options),
        upto="serve",
        like_a_checkpoint=override.like_a_checkpoint and not architecture.like,
    )
    return drafts.drafted(case, draft) if draft else case


def compared_case(architecture: Architecture) -> ModelCase | None:
    """For the `run` stage, if transformers has the model and it takes only text."""
    case = derived_case(architecture)
    if not (architecture.in_transformers and architecture.kind == "text") or has_towers(case.model_config):
        return None
    return run_case(architecture)


def run_case(architecture: Architecture) -> ModelCase:
    """For the `run` stage. With no reference, its output can still be compared between two targets."""
    case = derived_case(architecture)
    if has_towers(case.model_config) or architecture.host:  # their widths must fit each other
        return case.replace(upto="run", model_config=with_narrow_text(case.model_config))
    override = override_of(architecture.name)
    config = merged(narrowed(case.model_config), override.narrow)
    options = case.options | {"max-model-len": _SHORT_CONTEXT}
    return case.replace(model_config=config, options=options, needed=tuple(options), upto="run")


def other_paths(architecture: Architecture) -> list[ModelCase]:
    """Through a text model: from embeddings, from an earlier stage, and where its defaults do not lead."""
    if architecture.kind != "text":
        return []
    cases = [
        derived_case(architecture).with_options({"enable-prompt-embeds": True}),
        derived_case(architecture, stages=2).with_options({"pipeline-parallel-size": 2}),
    ]
    plain = compared_case(architecture) or derived_case(architecture)
    return [*cases, plain.with_config(changes)] if (changes := woken(plain.model_config)) else cases


def _with_towers_that_fit(config: Config) -> Config:
    """The defaults of a tower and of its language model often come from models of different sizes."""
    width = (config.get("text_config") or config).get("hidden_size")
    towers = (key for key, value in config.items() if isinstance(value, dict) and key != "text_config")
    return config | {
        key: config[key] | {name: width for name in ("out_hidden_size", "output_dim") if name in config[key]}
        for key in towers
        if width
    }


def _without_a_class(architecture: Architecture) -> Config:
    """Its checkpoints bring a class of their own. Llama's holds any key that it is given."""
    return DECODER | {key: USUAL[key] for key in architecture.reads if key in USUAL}


def _contexts(config: Config) -> Iterator[int]:
    for key, value in config.items():
        if key == "text_config" and value:
            yield from _contexts(value)
        elif key in ("max_position_embeddings", "model_max_length", "seq_length") and value:
            yield value
