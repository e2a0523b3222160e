"""A draft serves only beside another model. Its name tells which, and by what method."""

from __future__ import annotations

import re
from collections.abc import Iterable

from vllm_harness.strategies.engine.profiles import DRAFTS, Config
from vllm_harness.strategies.models.case import ModelCase

_USUAL_HOST = "Qwen3ForCausalLM"
_METHODS = ("eagle3", "eagle", "dflash", "dspark", "mtp")
_NOT_OF_THE_HOST = re.compile(rf"{'|'.join(_METHODS)}|draft|model|for(causallm|conditionalgeneration)|_")
_LAYERS = 4  # of the host, which hands the draft the states of its first three
_HEADS = dict.fromkeys(("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"), 1)


def method_of(draft: str) -> str | None:
    return next((method for method in _METHODS if method in draft.lower()), None)


def host_of(draft: str, others: Iterable[str]) -> str:
    """The first whose name starts as the draft's does, and has the least beyond that."""
    stem = _stem(draft)
    named = [name for name in others if len(stem) > 2 and _stem(name).startswith(stem)]
    return min(named, key=lambda name: len(_stem(name)), default=_USUAL_HOST)


def with_room_for(draft: str, config: Config) -> Config:
    """The host's config, before it is made small."""
    if method_of(draft) != "mtp":
        return config
    text = config.get("text_config")
    return config | _HEADS | ({"text_config": text | _HEADS} if text else {})


def least_layers(draft: str) -> int:
    return 2 if method_of(draft) in ("mtp", "eagle") else _LAYERS


def drafted(host: ModelCase, draft: str, changes: Config) -> ModelCase:
    method = method_of(draft)
    options = host.options | {
        "speculative-config.method": method,
        "speculative-config.num_speculative_tokens": 1 if method == "mtp" else 4,
    }
    case = host.replace(model=draft, options=options, needed=tuple(options), like_a_checkpoint=False)
    if method == "mtp":  # its weights are in the host's checkpoint
        return case
    text = host.model_config.get("text_config") or host.model_config
    own = {key: value for key, value in DRAFTS.get(method or "", {}).items() if key not in DRAFTS["small"]}
    kinds = {key: value[-1:] for key, value in text.items() if key.endswith("layer_types") and value}
    config = text | own | kinds | {"architectures": [draft], "num_hidden_layers": 1} | changes
    return case.replace(draft="draft", draft_config=config)


def _stem(name: str) -> str:
    return _NOT_OF_THE_HOST.sub("", name.lower())
