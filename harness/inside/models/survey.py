"""Reads the target's registry, and finds each architecture's config class."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from typing import Any

from vllm_harness.inside.errors import one_line, vllm_path
from vllm_harness.inside.models.sources import files_of, module_of, own_files, registered, text_of
from vllm_harness.strategies.engine.profiles import UNCOMPILED_ARCHITECTURE, Config
from vllm_harness.strategies.models.case import Architecture, Kind
from vllm_harness.strategies.models.drafts import host_of
from vllm_harness.strategies.models.overrides import override_of
from vllm_harness.strategies.plain import Table, to_plain

_TABLES: dict[str, Kind] = {
    "_SPECULATIVE_DECODING_MODELS": "draft",
    "_TRANSFORMERS_BACKEND_MODELS": "backend",
    "_MULTIMODAL_MODELS": "multimodal",
    "_TEXT_GENERATION_MODELS": "text",
}
_TASK = re.compile(r"(For[A-Z].*|LMHeadModel|(Bidirectional|Embedding|Chat)?Model|Config)$")
_NOT_OF_A_CHECKPOINT = ("transformers_version", "_name_or_path", "architectures")


def survey_registry(names: tuple[str, ...]) -> Table:
    found = {}
    for name, entry in registered().items():
        if name != UNCOMPILED_ARCHITECTURE:
            module = module_of(entry)
            own, files = (
                len(own_files(module)),
                tuple(vllm_path(str(file)) or file.name for file in files_of(module)),
            )
            plain = Architecture(
                name,
                _kind_of(name, entry),
                files[:own],
                files[own:],
                from_plugin=not module.startswith("vllm."),
                in_transformers=name in _model_types(),
            )
            found[name] = plain
    described = (_described(item, found) if name in names else item for name, item in found.items())
    return {"architectures": [to_plain(item) for item in described]}


def _described(item: Architecture, found: dict[str, Architecture]) -> Architecture:
    if item.kind != "draft":
        own = _with_defaults(item, module_of(registered()[item.name]))
        if own.config_class or own.problem or not (relative := _relative(item, found)):
            return own
        like = _with_defaults(relative, module_of(registered()[relative.name]))
        return dataclasses.replace(
            own, config_class=like.config_class, defaults=like.defaults, like=like.name
        )
    hosts = [name for kind in ("text", "multimodal") for name, other in found.items() if other.kind == kind]
    named = override_of(item.name).beside
    host = _described(found[named if named in found else host_of(item.name, hosts)], found)
    return dataclasses.replace(
        host, host=host.name, **{key: getattr(item, key) for key in ("name", "kind", "files", "imports")}
    )


def _relative(item: Architecture, found: dict[str, Architecture]) -> Architecture | None:
    """The nearest of its kind that transformers has, and whose code it builds on."""
    if item.kind == "text":  # these borrow single layers from any other
        return None
    source = "".join(map(text_of, own_files(module_of(registered()[item.name]))))
    named = set(re.findall(r"\w+", source))
    for file in item.files + item.imports:
        for other in found.values():
            is_of_its_kind = other.kind == "multimodal" or item.kind == "pooling"
            if file in other.files and other.in_transformers and is_of_its_kind and other.name in named:
                return other
    return None


def _kind_of(name: str, entry: Any) -> Kind:
    from vllm.model_executor.models import registry

    for table, kind in _TABLES.items():
        if name in getattr(registry, table, ()):
            return kind
    served_by = getattr(entry, "class_name", "")
    if "MultiModal" in served_by or name.endswith("ConditionalGeneration"):
        return "multimodal"
    return "text" if name.endswith("ForCausalLM") else "pooling"


def _with_defaults(architecture: Architecture, module: str) -> Architecture:
    source = "".join(map(text_of, own_files(module)))
    reads = tuple(sorted(set(re.findall(r"config\.([a-z]\w+)", source))))
    architecture = dataclasses.replace(architecture, reads=reads)
    try:
        if model_type := _model_type(architecture, source):
            text_only = architecture.kind == "text" and not architecture.name.endswith("Generation")
            name, defaults = _defaults(model_type, text_only=text_only)
            return dataclasses.replace(architecture, config_class=name, defaults=defaults)
    except Exception as error:
        return dataclasses.replace(architecture, problem=one_line(error)[:200])
    return architecture


@functools.cache
def _model_types() -> dict[str, list[str]]:
    """For each model class of transformers."""
    from transformers.models.auto import modeling_auto

    types: dict[str, list[str]] = {}
    for table in (item for name, item in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")):
        for model_type, classes in table.items():
            for name in [classes] if isinstance(classes, str) else classes:
                types.setdefault(name, []).append(model_type)
    return types


@functools.cache
def _class_names() -> dict[str, str]:
    """Of each model type's config class. vLLM's own take the place of transformers'."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    own = {key: getattr(item, "__name__", item) for key, item in dict.items(_CONFIG_REGISTRY)}
    return {**CONFIG_MAPPING_NAMES, **own}


def _stem(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _TASK.sub("", name).lower())


def _model_type(architecture: Architecture, source: str) -> str | None:
    """By transformers' word, else by its name, else the class in its source whose name is most like it."""
    classes, stem = _class_names(), _stem(architecture.name)
    if like := override_of(architecture.name).like:
        return like if like in classes else None
    named = [key for key, name in classes.items() if stem in (_stem(key), _stem(name))]
    if candidates := _model_types().get(architecture.name) or named:
        return max(
            candidates, key=lambda key: (key.endswith("_text") == (architecture.kind == "text"), key in named)
        )
    mentioned = set(re.findall(r"\b[A-Z]\w+Config\b", source))
    return max(
        (key for key, name in classes.items() if name in mentioned and not re.search("vision|audio", key)),
        key=lambda key: sum(_stem(classes[key]).startswith(stem[:end]) for end in range(len(stem) + 1)),
        default=None,
    )


def _defaults(model_type: str, *, text_only: bool) -> tuple[str, Config]:
    from transformers import CONFIG_MAPPING
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    config = (_CONFIG_REGISTRY if model_type in _CONFIG_REGISTRY else CONFIG_MAPPING)[model_type]()
    text = getattr(config, "text_config", None)
    if text_only and getattr(text, "model_type", None) in _class_names():
        config, model_type = text, text.model_type  # type: ignore[union-attr]
    defaults = json.loads(config.to_json_string()) | {"model_type": model_type}
    return type(config).__name__, {
        key: item for key, item in defaults.items() if key not in _NOT_OF_A_CHECKPOINT
    }
