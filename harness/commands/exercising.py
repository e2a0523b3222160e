"""What `try` does to make use of a command's options, and which of them no request made use of."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from vllm_harness.strategies.engine.case import EngineCase, Exercise
from vllm_harness.strategies.engine.feature_requests import (
    CONSTANT_REQUESTS,
    DRAFTED_GRAMMAR_REQUESTS,
    DRAFTED_REQUESTS,
    FEATURE_REQUESTS,
)
from vllm_harness.strategies.engine.requests import USUAL_REQUESTS
from vllm_harness.strategies.models.parts import reasons
from vllm_harness.strategies.models.sizes import has_towers

_EXERCISES: dict[Exercise, str] = {
    "longest-prompt": "max-model-len",
    "reset-prefix-cache": "kv-(transfer|offloading).*",
    "reset-connector": "kv-transfer-config.*",
    "sleep": "enable-sleep-mode",
    "reload-weights": "enable-sleep-mode|weight-transfer-config.*",
    "reload-adapters": "enable-lora",
    "move-experts": "enable-eplb",
}
# Options that act only on some requests, with the count in the traffic that shows them at work.
_SHOWN_BY = {
    "max-model-len": "longest-prompt",
    "enable-sleep-mode": "sleep",
    "kv-(transfer|offloading).*": "loads from the KV connector",
    "lora-modules": "requests with a named adapter",
    "enable-lora|(max|fully-sharded)-.*lora.*|lora-.*": "requests with an adapter",
    "reasoning-.*|structured-outputs-config.reasoning.*": "structured answers after reasoning",
    "structured-outputs-config.*": "structured answers",
    "spec(ulative-config|-).*": "drafts rejected|drafts accepted",
    "enable-prefix-caching|prefix-caching-.*": "prefix-cache hits",
    "(allowed-(local-)?)?media-.*": "",
    ".*video.*": "requests with video",
    ".*audio.*": "requests with audio",
    "mm-.*|.*-mm-.*": "images",
    "data-parallel-size|dp|all2all-backend": "steps with .* data-parallel .*",
    "enable-eplb|eplb-config.*": "move-experts",
    "data-parallel-.*|dp[a-z]|enable-(dbo|elastic-ep)": "",
    "enable-prompt-embeds|(kv-events|ec-transfer|weight-transfer|profiler)-config.*|otlp-.*": "",
    "(override-)?generation-config.*|scheduling-policy|served-model-name": "",
}


def with_exercises(case: EngineCase) -> EngineCase:
    names = _enabled(case)
    wanted = (
        name for name, pattern in _EXERCISES.items() if any(re.fullmatch(pattern, own) for own in names)
    )
    clips: tuple[Exercise, ...] = ("video", "audio") if has_towers(case.target_json) else ()
    return case if case.upto in ("config", "build") else case.replace(exercises=(*wanted, *clips))


def with_requests(case: EngineCase) -> EngineCase:
    """Return the case with a request for each feature of sampling. With real weights those take minutes."""
    if case.requests or case.real_weights:
        return case
    drafted = (*DRAFTED_REQUESTS, *DRAFTED_GRAMMAR_REQUESTS * reasons(case)) * any(
        name.startswith("spec") for name in case.option_names()
    )
    return case.replace(requests=(*USUAL_REQUESTS, *CONSTANT_REQUESTS, *FEATURE_REQUESTS, *drafted))


def not_exercised(case: EngineCase, facts: Mapping[str, Any]) -> list[str]:
    """Return the flags of the command that no request made use of. Without traffic, none was sent."""
    traffic, idle = facts.get("traffic", {}), []
    for name in _enabled(case):
        shown_by = next((count for pattern, count in _SHOWN_BY.items() if re.fullmatch(pattern, name)), None)
        if shown_by is None:
            is_used = name not in [own.replace("_", "-") for own in facts.get("server_options", ())]
        else:
            is_used = any(re.fullmatch(shown_by, count) for count in traffic)
        idle += [f"--{name.partition('.')[0]}"] * (not is_used)
    return list(dict.fromkeys(idle))


def _enabled(case: EngineCase) -> list[str]:
    names = (name for name in case.option_names() if case.options.get(name) is not False)
    return [name.replace("_", "-") for name in names]
