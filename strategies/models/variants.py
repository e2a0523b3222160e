"""Changes to a config.json that bring into play what its class's defaults leave idle."""

from __future__ import annotations

import re

from vllm_harness.strategies.engine.profiles import Config

_FACTOR = re.compile(r"(?!rope|init|.*(aux|loss)).*(multiplier|scale|scaling|scaling_factor)")
_SHARED_EXPERTS = re.compile(r"(n|num|moe_num)_shared_experts?")
_SWITCH = re.compile(
    r"\w*bias|tie_word_embeddings|\w*qk_(layer)?norm|norm_topk_prob|\w*parallel_(residual|attn)"
)


def woken(config: Config) -> Config:
    """A factor of 1 hides the arithmetic around it, and a count of 0 a whole module."""
    changes: Config = {}
    for key, value in config.items():
        if type(value) in (int, float) and value == 1 and _FACTOR.fullmatch(key):
            changes[key] = 2.0 if type(value) is float else 2
        elif type(value) is int and value == 0 and _SHARED_EXPERTS.fullmatch(key):
            changes[key] = 1
    return changes


def switched(config: Config) -> Config:
    """Each switch on which the checkpoints of one family often differ, the other way."""
    return {key: not value for key, value in config.items() if type(value) is bool and _SWITCH.fullmatch(key)}
