"""Makes up the tokenizer and processor of a model that came without them, from their classes' defaults."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import re
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_harness.inside.errors import vllm_folder
from vllm_harness.inside.models.sources import module_of, own_files, registered, text_handling, text_of
from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.models.overrides import override_of
from vllm_harness.strategies.models.overrides.override import merged
from vllm_harness.strategies.models.sizes import has_towers, whole_model

_SPECIAL = r"""["'](<[^\s"'<>{}]{1,40}>|\[[A-Z_]{3,20}\])"""
_NAMED = re.compile(rf"\b(\w+_token)\b(?:(?!_token\w* =)[^\n]|(?<=\()\n){{0,100}}?{_SPECIAL}[\"']")
_ASKED_FOR = re.compile(r"""tokenizer(?:\.|, ["'])(?!add_)(\w+_token)(?:_id)?\b(?!\()""")
_ORDINARY = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
# Each part of a processor: transformers' table of classes, and the file that it has to itself.
_PARTS = {
    "image_processor": ("image_processing_auto", "preprocessor_config.json"),
    "video_processor": ("video_processing_auto", "video_preprocessor_config.json"),
    "feature_extractor": ("feature_extraction_auto", "preprocessor_config.json"),
}


def made_up_files(config: Config, *, reasons: bool) -> dict[str, Any]:
    """The tokenizer has each special token that the model's code names, under its id in the config."""
    architecture = next(iter(config.get("architectures") or ()), "")
    entry, override = registered().get(architecture), override_of(architecture, *_named_for(config))
    own = "".join(map(text_of, own_files(module_of(entry)) if entry else ()))
    kinds = _model_types(config, own) if has_towers(config) else []
    kinds = [override.processed_like] if override.processed_like else kinds
    processor = _class_for("processing_auto", "processor", kinds)
    source = _processor_source(processor) + own
    source += "".join(map(text_of, text_handling(module_of(entry)) if entry else ()))
    folders = (Path(vllm_folder() or "", name) for name in ("reasoning", "parser") if reasons)
    parsers = "".join(text_of(file) for folder in folders for file in sorted(folder.glob("*.py")))
    files = _tokenizer(config, source, parsers, override.tokens)
    if processor:
        whole = files["processor_config.json"] = {"processor_class": processor} | _from_towers(
            config, processor
        )
        for part, (table, file) in _PARTS.items():
            if name := _class_for(table, part, kinds) or _named_in(source, part):
                settings = {f"{part}_type": name} | _from_towers(config, name) | override.files.get(file, {})
                files[file] = files.get(file, {"processor_class": processor}) | settings
                whole |= {part: settings} if part in _class(processor).get_attributes() else {}
    return merged(files, override.files)


def _named_for(config: Config) -> list[str]:
    """The architecture of transformers' whose config class this is."""
    tables = ("model_for_image_text_to_text", "model_for_multimodal_lm")
    return [_table("modeling_auto", table).get(config.get("model_type"), "") for table in tables]


def _model_types(config: Config, source: str) -> list[str]:
    """Its own, then its parts', then those that use the same processor, or one that its code names."""
    parts = [config, whole_model(config), *(part for part in config.values() if isinstance(part, dict))]
    kinds = [str(part.get("model_type")).removesuffix("_thinker") for part in parts]
    table = _table("processing_auto", "processor")
    first = [table.get(kinds[0]) or table.get(kinds[1])]
    names = first if first[0] else re.findall(r"\b\w+Processor\b", source)
    return [*kinds[:2], *(kind for name in names for kind in table if table[kind] == name), *kinds[2:]]


def _table(module: str, part: str) -> Any:
    tables = importlib.import_module(f"transformers.models.auto.{module}")
    return getattr(tables, f"{part.upper()}_MAPPING_NAMES", {})


def _class_for(module: str, part: str, model_types: list[str]) -> str | None:
    table = _table(module, part)
    names = next(filter(None, map(table.get, model_types)), ())
    names = [names] if isinstance(names, str) else names.values() if isinstance(names, dict) else names
    return next((name.removesuffix("Pil") for name in names if name), None)


def _named_in(source: str, part: str) -> str | None:
    """For a part that transformers' tables leave out."""
    names = re.findall(rf"\b[A-Z]\w+{part.title().replace('_', '')}\b", source)
    usable = (name for name in names if not name.startswith(("Auto", "Base", "Sequence")))
    return next((name for name in usable if hasattr(importlib.import_module("transformers"), name)), None)


def _class(name: str) -> Any:
    return getattr(importlib.import_module("transformers"), name)


def _processor_source(name: str | None) -> str:
    spec = importlib.util.find_spec(_class(name).__module__) if name else None
    return text_of(Path(spec.origin)) if spec and spec.origin else ""


def _from_towers(config: Config, class_name: str) -> Config:
    """The settings that must agree with the model's, of those that the class has."""
    config = whole_model(config)
    vision, audio = config.get("vision_config") or {}, config.get("audio_config") or config
    side = vision.get("image_size")
    square = {"height": side, "width": side} if isinstance(side, int) else None
    kind = _class(class_name)
    wanted = {
        "patch_size": vision.get("patch_size"),
        "temporal_patch_size": vision.get("temporal_patch_size"),
        "merge_size": vision.get("spatial_merge_size"),
        "spatial_merge_size": config.get("spatial_merge_size"),
        "feature_size": audio.get("num_mel_bins"),
        "image_seq_length": config.get("mm_tokens_per_image"),
        "image_grid_pinpoints": config.get("image_grid_pinpoints"),
        "num_query_tokens": config.get("num_query_tokens"),
        "vision_feature_select_strategy": config.get("vision_feature_select_strategy"),
        "num_additional_image_tokens": int(vision.get("model_type") == "clip_vision_model"),
        "max_image_size": {"longest_edge": side} if square else None,
        "crop_size": square if getattr(kind, "crop_size", None) else None,
        "size": square if "height" in (getattr(kind, "size", None) or ()) else None,
    }
    code = getattr(kind.__init__, "__wrapped__", kind.__init__).__code__
    known = {*dir(kind), *code.co_varnames}
    return {key: value for key, value in wanted.items() if value is not None and key in known}


def _token_ids(config: Config) -> Iterator[tuple[str, int]]:
    for value in config.values():
        if isinstance(value, dict):
            yield from _token_ids(value)
    for key, value in config.items():
        if (match := re.fullmatch(r"(\w+_token)_(id|index)", key)) and type(value) is int and value >= 0:
            yield match[1], value


def _tokenizer(config: Config, source: str, more_source: str, given: dict[str, str]) -> dict[str, Any]:
    ids = dict(_token_ids(config))
    named = {name: f"<{name}>" for name in (*ids, *_ASKED_FOR.findall(source))}
    named |= dict(reversed(_NAMED.findall(source))) | _ORDINARY | given
    vocabulary: dict[str, int] = {}
    for name in sorted(ids, key=_ORDINARY.__contains__):
        if ids[name] not in vocabulary.values():
            vocabulary.setdefault(named[name], ids[name])
    special = dict.fromkeys([*named.values(), *re.findall(_SPECIAL, source + more_source)])
    taken = set(vocabulary.values())
    free = (token for token in itertools.count() if token not in taken)
    for word in (*string.printable, *special, "\n" * 2, "\n" * 3, "\n" * 4):
        if word not in vocabulary:
            vocabulary[word] = next(free)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": vocabulary[word], "content": word, "special": True, **plain} for word in special
            ],
            "decoder": {"type": "Fuse"},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unk>"},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": _TEMPLATE,
            **_ORDINARY,
            "extra_special_tokens": {name: word for name, word in named.items() if name not in _ORDINARY},
        },
    }
