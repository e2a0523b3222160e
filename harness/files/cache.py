"""The one folder in which the harness keeps what it can make again."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    chosen = os.environ.get("VLLM_HARNESS_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("vllm-harness")


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
