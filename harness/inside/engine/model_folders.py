"""Writes a case's models as folders with no weights."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES, Config

MODELS_FOLDER = "models"


def needs_tokenizer(case: EngineCase) -> bool:
    """Whether vLLM cannot start without one."""
    reasons = any("reasoning" in word for word in (*case.options, *case.arguments, case.yaml))
    return reasons or _has_processor(case.target_json)


def _has_processor(config: Config) -> bool:
    """vLLM runs a multimodal model's processor at start-up, and we can write one only for LLaVA."""
    return config.get("model_type") == "llava"


def model_folder(name: str, config: Config) -> str:
    """vLLM guesses some things from a path, so a user's model keeps its name and a profile has none."""
    text = json.dumps(config)
    for profile in set(re.findall(r'"profile/([\w-]+)"', text)) & set(PROFILES):
        _put_in_hub_cache(profile)
    label = "model" if name in PROFILES else re.sub(r"[^\w.-]|^\.", "_", name)[:120]
    folder = Path(MODELS_FOLDER, hashlib.sha256(text.encode()).hexdigest()[:8], label)
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in tokenizer_files(config).items():
            (folder / file).write_text(json.dumps(content))
        (folder / "config.json").write_text(text)
    return str(folder)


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
