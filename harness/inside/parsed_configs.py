"""Lets transformers parse each of our config.json files once: that is a third of a `config` case's time."""

from __future__ import annotations

import copy
import functools
from typing import Any

from vllm_harness.gpu.errors import passes_on

_KEPT = 64


def remember_parsed_configs(folder: str) -> None:
    """For models under `folder`, whose paths name their content. Each caller gets its own copy."""
    from transformers import CONFIG_MAPPING, AutoConfig

    parse = AutoConfig.from_pretrained

    @functools.lru_cache(_KEPT)
    @passes_on
    def parse_once(path: str, _classes: Any, **options: Any) -> Any:
        return parse(path, **options)

    @passes_on
    def from_pretrained(pretrained_model_name_or_path: Any, **options: Any) -> Any:
        path = pretrained_model_name_or_path
        plain = all(value is None or isinstance(value, bool | str) for value in options.values())
        if not (plain and str(path).startswith(f"{folder}/")) or options.get("trust_remote_code"):
            return parse(path, **options)
        # vLLM registers its own classes for some model types just before it asks.
        return copy.deepcopy(parse_once(path, tuple(CONFIG_MAPPING._extra_content.items()), **options))

    AutoConfig.from_pretrained = staticmethod(from_pretrained)
