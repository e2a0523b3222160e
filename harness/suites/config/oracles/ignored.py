"""The `ignored-option` oracle: an explicit option had no effect, and vLLM did not say so."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.option_context import can_be_built
from vllm_harness.strategies.engine.option_space import Option
from vllm_harness.strategies.plain import Json

_WHERE = "vllm/engine/arg_utils.py:EngineArgs.create_engine_config"
# Flags that are not spelt like the setting that they fill.
_SETTINGS = {
    "kv-cache-dtype": "cache_config.cache_dtype",
    "attention-backend": "attention_config.backend",
    "scheduling-policy": "scheduler_config.policy",
}
# Options whose effect shows only in what a built engine chose.
_CHOICES = {
    "attention-backend": "backend",
    "attention-config.backend": "backend",
    "speculative-config.attention_backend": "draft_backend",
}
_FILLER = {"enable", "disable", "use", "num", "max", "min", "size", "config", "mode", "per", "for", "of"}
_RARE_WORD_LENGTH = 8
_ABSENT = object()
_SET_BY_VLLM = re.compile(
    r"(?i)\b(resolved|derived|set|populated) (by|in|during) \S*(post_init|VllmConfig)|derived automatically"
    r"|not user-settable|not meant to be set|will be overridden|deprecated\W+(and )?has no effect"
)
_ONLY_FOR_A_METHOD = re.compile(r"(?i)when using (?:the )?(\w+) (?:proposer|method)")


def ignored_option(trial: Trial[EngineCase], documentation: Callable[[str], str]) -> Iterator[Violation]:
    case, outcome = trial.case, trial.outcome
    if outcome.verdict != "accepted":
        return
    for name, asked in case.options.items():
        got = _resolved(outcome, name)
        if got is _ABSENT or not _conflicts(asked, got) or _is_mentioned(name, outcome):
            continue
        if _is_contradicted(case, name, got) or _is_documented(documentation(name), outcome):
            continue
        violation = Violation(
            "ignored-option", _WHERE, name, f"--{name} is {asked}, and vLLM silently uses {got}"
        )
        if trial.wanted(violation) and _is_without_effect(trial, name, got):
            yield violation


def _resolved(outcome: Outcome, name: str) -> object:
    if name in _CHOICES and _CHOICES[name] in outcome.chosen:
        return outcome.chosen[_CHOICES[name]].split("+")
    settings = outcome.facts["settings"]
    if outcome.stage != "config":  # a started engine rewrites these to describe its own part of the layout
        settings = {key: value for key, value in settings.items() if not key.startswith("parallel_config.")}
    path = _SETTINGS.get(name, name.replace("-", "_"))
    if "." in path:
        return settings.get(path, _ABSENT)
    found = [
        value
        for key, value in settings.items()
        if key.endswith(f".{path}") and not key.startswith("speculative")
    ]
    return found[0] if len(found) == 1 else _ABSENT


def _conflicts(asked: Json, got: object) -> bool:
    """Only where the two can be compared: "auto", 0 and -1 ask vLLM to choose."""
    if isinstance(asked, bool):
        return isinstance(got, bool) and asked != got
    if isinstance(asked, int | float):
        return asked > 0 and type(got) in (int, float) and asked != got
    if isinstance(asked, str) and asked.lower() != "auto" and isinstance(got, str | list):
        # A backend may report its family's name: FLASHINFER_MLA_SPARSE for FLASHINFER_MLA_SPARSE_SM120.
        names = [got.lower()] if isinstance(got, str) else [str(item).lower() for item in got]
        return not any(
            asked.lower() == name or (isinstance(got, list) and name in asked.lower()) for name in names
        )
    return False


def _is_contradicted(case: EngineCase, name: str, got: object) -> bool:
    """The command gives one setting twice, as a flag and inside a JSON flag. One of them has to lose."""
    return any(
        ("." in other) != ("." in name)
        and "speculative" not in other + name  # a draft's settings are its own
        and Option(other).leaf == Option(name).leaf
        and value == got
        for other, value in case.options.items()
    )


def _is_documented(text: str, outcome: Outcome) -> bool:
    """The option's own text says that vLLM sets it, or that it belongs to a method that is not in use."""
    scope = _ONLY_FOR_A_METHOD.search(text)
    method = str(outcome.facts["settings"].get("speculative_config.method"))
    return bool(_SET_BY_VLLM.search(text) or (scope and scope[1].lower() not in method))


def _is_mentioned(name: str, outcome: Outcome) -> bool:
    """Generous on purpose: "CUDA graphs are off" does name cudagraph_mode."""
    words = [word for word in re.split("[-_]", name.rpartition(".")[2].lower()) if word not in _FILLER]
    stems = [word[:5] for word in words]
    for line in (*outcome.warnings, *outcome.facts.get("informed", ())):
        text = re.sub(r"[^a-z0-9]", "", line.lower())
        if stems and 2 * sum(stem in text for stem in stems) > len(stems):
            return True
        if line in outcome.warnings and any(word in text for word in words if len(word) > _RARE_WORD_LENGTH):
            return True
    return False


def _is_without_effect(trial: Trial[EngineCase], name: str, got: object) -> bool:
    case = trial.case
    without = trial.run(case.without_option(name))
    if without.verdict != "accepted" or without.chosen != trial.outcome.chosen:
        return False
    if set(trial.outcome.warnings) - set(without.warnings):  # whatever its words, it is about this option
        return False
    if name not in _CHOICES and without.facts["settings"] != trial.outcome.facts["settings"]:
        return False
    if isinstance(got, str) and _is_alias(trial, name, got):
        return False
    if _yields_to_a_tighter_limit(trial, name, got):
        return False
    if trial.outcome.stage == "config" and all(map(can_be_built, (*case.options, *case.env))):
        built = trial.run(case.replace(upto="build"))  # the warning, or a refusal, may yet come
        return built.verdict == "accepted" and not _is_mentioned(name, built)
    return True


def _is_alias(trial: Trial[EngineCase], name: str, got: str) -> bool:
    """ "half" becomes "float16" whatever else is set: that is a spelling, not an override."""
    section = name.rpartition(".")[0]
    if section == "speculative-config":  # it cannot be given alone
        return name.endswith(".method")
    alone = _resolved_alone(trial, name)
    return alone is None or _conflicts(trial.case.options[name], alone)


def _yields_to_a_tighter_limit(trial: Trial[EngineCase], name: str, got: object) -> bool:
    """A maximum is kept when another option leaves less. It is not when vLLM lowers it unasked."""
    is_maximum = "max" in Option(name).leaf.split("_")
    if not (is_maximum and type(got) is int and 0 < got < trial.case.options[name]):
        return False
    alone = _resolved_alone(trial, name)
    return alone is _ABSENT or (type(alone) is int and alone > got)


def _resolved_alone(trial: Trial[EngineCase], name: str) -> object:
    """What the option becomes with no other beside it; None if it is not accepted so."""
    asked = trial.case.options[name]
    alone = trial.run(EngineCase(options={name: asked}, plugins=trial.case.plugins, upto="config"))
    return _resolved(alone, name) if alone.verdict == "accepted" else None
