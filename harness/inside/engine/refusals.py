"""Decides whether vLLM was right to turn one of our requests away."""

from __future__ import annotations

import re

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.errors import one_line
from vllm_harness.inside.statements import without_values
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES

# These are in so many options and messages that to share one of them means nothing.
_COMMON_WORDS = frozenset(
    [
        "and",
        "config",
        "disable",
        "enable",
        "false",
        "for",
        "json",
        "max",
        "min",
        "mode",
        "model",
        "num",
        "per",
        "prompt",
        "request",
        "size",
        "the",
        "token",
        "tokens",
        "true",
        "use",
        "vllm",
    ]
)
_TOO_LONG = re.compile(r"maximum (model|context) length|max.model.len")
_ABOUT_THE_MODEL = re.compile(r"\bmodels?\b|support", re.IGNORECASE)


def is_a_refusal(error: Exception) -> bool:
    return isinstance(error, ValueError | NotImplementedError) or "Validation" in type(error).__name__


def excuse_or_raise(error: Exception, case: EngineCase, *, is_needed: bool) -> str:
    """Return the reason for a refusal that the command or the model accounts for. Raise any other again.

    Without a request that `is_needed`, a stage has no verdict, however good the reason.
    """
    message = str(error).lower()
    if not is_a_refusal(error):
        raise error
    is_the_commands = _names_an_option(message, case) or _TOO_LONG.search(message)
    is_the_models = case.model not in PROFILES and not is_needed and _ABOUT_THE_MODEL.search(message)
    if not (is_the_commands or is_the_models):
        raise error
    if is_needed:
        cause = without_values(one_line(error))[:200]
        raise Unsupported(f"the command leaves no room for our request: {cause}") from None
    return one_line(error)[:200]


def _names_an_option(message: str, case: EngineCase) -> bool:
    names = " ".join([*case.option_names(), *case.env]).lower()
    words = set(re.findall(r"[a-z]{3,}", names)) - _COMMON_WORDS
    return not words.isdisjoint(re.findall(r"[a-z]+", message))
