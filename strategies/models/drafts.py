"""A draft serves only beside another model. Its name tells which, and by what method."""

from __future__ import annotations

import re
from collections.abc import Iterable

from vllm_harness.strategies.engine.profiles import DRAFTS, Config
from vllm_harness.strategies.models.case import ModelCase
from vllm_harness.strategies.models.overrides import override_of
from vllm_harness.strategies.models.overrides.override import merged
from vllm_harness.strategies.models.sizes import last_layer

_USUAL_HOST = "Qwen3ForCausalLM"
_METHODS = ("eagle3", "eagle", "dflash", "dspark", "dfly", "mtp")
_NOT_OF_THE_HOST = re.compile(rf"{'|'.join(_METHODS)}|draft|model|for(causallm|conditionalgeneration)|_")
_LAYERS = 4  # of the host, which hands the draft the states of its first three
_HEADS = dict.fromkeys(("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"), 1)


def method_of(draft: str) -> str | None:
    return override_of(draft).method or next((method for method in _METHODS if method in draft.lower()), None)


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


def drafted(host: ModelCase, draft: str) -> ModelCase:
    method, override = method_of(draft), override_of(draft)
    options = {
        "speculative-config.method": method,
        "speculative-config.num_speculative_tokens": 1 if method == "mtp" else 4,
    } | host.options
    case = host.replace(model=draft, options=options, needed=tuple(options), like_a_checkpoint=False)
    if override.in_the_host or (method == "mtp" and not override.exactly):
        return case
    text = last_layer(host.model_config.get("text_config") or host.model_config)
    own = {key: value for key, value in DRAFTS.get(method or "", {}).items() if key not in DRAFTS["small"]}
    own |= {"target_hidden_size": text.get("hidden_size")} if method == "dspark" else {}
    config = merged(text | own | {"architectures": [draft]}, override.exactly)
    return case.replace(draft="draft", draft_config=config)


def _stem(name: str) -> str:
    return _NOT_OF_THE_HOST.sub("", name.lower())
