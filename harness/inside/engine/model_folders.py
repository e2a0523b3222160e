"""Writes a case's models as folders with no weights."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from vllm_harness.strategies.engine.carried import CARRIED_FOLDER, Files, unpacked
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES, Config
from vllm_harness.strategies.models.sizes import has_towers

MODELS_FOLDER = "models"
_TOKENIZER = re.compile(r"tokenizer\.(json|model.*)|vocab\.(json|txt)|tekken.*\.json|.*\.(model|tiktoken)")
_PROCESSOR = re.compile(r"(pre)?processor_config\.json|params\.json")


def needs_tokenizer(case: EngineCase) -> bool:
    """Whether vLLM cannot start without one."""
    return _reasons(case) or _has_processor(case.target_json)


def missing_parts(case: EngineCase) -> list[str]:
    """What a user's model came without, and so gets a made-up one of."""
    parts = {"tokenizer": _TOKENIZER} | ({"processor": _PROCESSOR} if has_towers(case.target_json) else {})
    return [part for part, names in parts.items() if not any(map(names.fullmatch, case.model_files))]


def _reasons(case: EngineCase) -> bool:
    return any("reasoning" in word for word in (*case.options, *case.arguments, case.yaml))


def _has_processor(config: Config) -> bool:
    """vLLM runs a multimodal model's processor at start-up, and LLaVA's is the one that profiles need."""
    return config.get("model_type") == "llava"


def write_folders(case: EngineCase) -> tuple[str, str]:
    """Those of the model and its draft. Files that options name are written too."""
    _write(Path(CARRIED_FOLDER), case.files)
    made_up = {}
    if case.model not in PROFILES and (missing := missing_parts(case)):
        from vllm_harness.inside.models.processors import made_up_files

        made_up = {
            file: json.dumps(content)
            for file, content in made_up_files(case.target_json, reasons=_reasons(case)).items()
            if ("tokenizer" if file.startswith("tokenizer") else "processor") in missing
        }
    model = model_folder(case.model, case.target_json, made_up | case.model_files)
    return model, model_folder(case.draft, case.draft_json, case.draft_files) if case.draft else ""


def model_folder(name: str, config: Config, files: Files | None = None) -> str:
    """vLLM guesses some things from a path, so a user's model keeps its name and a profile has none."""
    text, files = json.dumps(config), files or {}
    for profile in set(re.findall(r'"profile/([\w-]+)"', text)) & set(PROFILES):
        _put_in_hub_cache(profile)
    label = "model" if name in PROFILES else re.sub(r"[^\w.-]|^\.", "_", name)[:120]
    content = text + json.dumps(files) * bool(files)
    folder = Path(MODELS_FOLDER, hashlib.sha256(content.encode()).hexdigest()[:8], label)
    if not (folder / ".written").exists():
        if not any(map(_TOKENIZER.fullmatch, files)):
            _write(folder, {file: json.dumps(content) for file, content in tokenizer_files(config).items()})
        _write(folder, files | ({"config.json": text} if config else {}) | {".written": ""})
    return str(folder)


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(unpacked(content))


def _put_in_hub_cache(profile: str) -> None:
    """A config may name another model by its Hub id; "profile/dense" is one that works offline."""
    repository, commit = Path.home() / f".cache/huggingface/hub/models--profile--{profile}", "0" * 40
    for file, text in (
        ("refs/main", commit),
        (f"snapshots/{commit}/config.json", json.dumps(PROFILES[profile])),
    ):
        (repository / file).parent.mkdir(parents=True, exist_ok=True)
        (repository / file).write_text(text)


def tokenizer_files(config: Config) -> dict[str, Any]:
    special = ("<unk>", "<s>", "</s>", "<image>", "<think>", "</think>")
    words = {word: token for token, word in enumerate(special)} | {
        "<image>": config.get("image_token_index", 3)
    }
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": token, "content": word, "special": True, **plain} for word, token in words.items()
            ],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "<unk>"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"},
        **(_processor_files(config) if _has_processor(config) else {}),
    }


def _processor_files(config: Config) -> dict[str, Any]:
    vision = config.get("vision_config", {})
    side = vision.get("image_size", 336)
    return {
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "image_token": "<image>",
            "patch_size": vision.get("patch_size", 14),
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": side},
            "crop_size": {"height": side, "width": side},
        },
    }
