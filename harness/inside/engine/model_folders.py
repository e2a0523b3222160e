"""Writes a case's models as folders. Their weights, if they have any, are all zeros."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path

from vllm_harness.strategies.engine.carried import CARRIED_FOLDER, Files, unpacked
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.outlines import OUTLINE, write_outlined
from vllm_harness.strategies.engine.profiles import PROFILES, Config
from vllm_harness.strategies.engine.requests import have_features
from vllm_harness.strategies.models.own_class import class_files
from vllm_harness.strategies.models.parts import (
    TOKENIZER,
    missing_parts,
    reasons,
    spelling_tokenizer_files,
    tokenizer_files,
)
from vllm_harness.strategies.models.sizes import has_towers

MODELS_FOLDER = "models"
_WORDS = 64  # vLLM may hold `allowed_token_ids` to the size of the tokenizer


def write_folders(case: EngineCase) -> tuple[str, str]:
    """Those of the model and its draft. Files that options name are written too."""
    _write(Path(CARRIED_FOLDER), case.files)
    made_up, for_draft = _made_up_parts(case), case.draft_files
    if made_up and have_features(case.requests) and not any(map(TOKENIZER.fullmatch, for_draft)):
        for_draft = {file: text for file, text in made_up.items() if file.startswith("tokenizer")} | for_draft
    model = model_folder(
        case.model, case.target_json, made_up | class_files(case.target_json) | case.model_files
    )
    return model, model_folder(case.draft, case.draft_json, for_draft) if case.draft else ""


def _made_up_parts(case: EngineCase) -> Files:
    missing, files = missing_parts(case), {}
    is_simple = case.model in PROFILES or not (has_towers(case.target_json) or reasons(case))
    if have_features(case.requests) and is_simple and "tokenizer" in missing:
        files = spelling_tokenizer_files(case.target_json)
    elif case.model not in PROFILES and missing:
        from vllm_harness.inside.models.processors import made_up_files

        files = made_up_files(case.target_json, reasons=reasons(case))
    return {
        file: json.dumps(content)
        for file, content in files.items()
        if ("tokenizer" if file.startswith("tokenizer") else "processor") in missing
    }


def model_folder(name: str, config: Config, files: Files | None = None) -> str:
    """vLLM guesses some things from a path, so a user's model keeps its name and a profile has none."""
    text, files = json.dumps(config), files or {}
    for profile in set(re.findall(r'"profile/([\w-]+)"', text)) & set(PROFILES):
        _put_in_hub_cache(profile)
    label = "model" if name in PROFILES else re.sub(r"[^\w.-]|^\.", "_", name)[:120]
    content = text + json.dumps(files) * bool(files)
    folder = Path(MODELS_FOLDER, hashlib.sha256(content.encode()).hexdigest()[:8], label)
    if not (folder / ".written").exists():
        if not any(map(TOKENIZER.fullmatch, files)):
            _write(
                folder,
                {file: json.dumps(content) for file, content in tokenizer_files(config, _WORDS).items()},
            )
        _write(folder, ({"config.json": text} if config else {}) | files | {".written": ""})
    return str(folder)


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(OUTLINE):
            write_outlined(folder / name.removesuffix(OUTLINE), unpacked(content))
        else:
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
