"""Marks the cases in which the search has bent a profile to reach a guard."""

from __future__ import annotations

from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import VARIED_KEYS
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.engine.runs import SHORTENED_KEYS


def marked_if_odd(case: EngineCase) -> EngineCase:
    """No checkpoint has such a config.json, so only the wording of its refusal is judged."""
    pairs = ((case.model, case.model_config), (case.draft, case.draft_config))
    usual = VARIED_KEYS | SHORTENED_KEYS | ({"quantization_config"} if case.upto == "run" else set())
    is_odd = any(name in PROFILES and set(changes) - usual for name, changes in pairs)
    return case if is_odd == case.odd_config else case.replace(odd_config=is_odd)
