"""From validation to the model runner: what passes has its own speculator, and the reverse."""

from __future__ import annotations

import re
from collections.abc import Iterator

from vllm_harness.records.finding import Violation
from vllm_harness.records.methods import Method, Survey
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.speculative.case import METHOD
from vllm_harness.strategies.speculative.dispatch import VARIED, with_setting_changed
from vllm_harness.strategies.speculative.method_setups import KNOWN_METHODS
from vllm_harness.suites.speculative.oracles.losslessness import runs_to_the_end

_DISPATCH = "vllm/v1/worker/gpu/spec_decode/__init__.py:init_speculator"
_REFUSES_THE_NAME = re.compile(
    r"(unsupported|unknown) speculative method|support.*speculative method '", re.I
)


def gets_its_own_speculator(trial: Trial[EngineCase], method: Method, survey: Survey) -> Iterator[Violation]:
    outcome = trial.outcome
    if outcome.stage == "config" or outcome.chosen.get("runner") != "V2":
        return
    chosen = outcome.chosen.get("speculator")
    others = {other.speculator for other in survey.methods} - {method.speculator}
    if outcome.error.where == _DISPATCH if outcome.error else chosen is None:
        signature = f"{method.name} passes validation, and has no speculator"
        yield Violation(
            "fail-open", _DISPATCH, signature, f"{signature}: {outcome.message or 'none is built'}"
        )
    elif chosen and (not method.has_speculator or chosen in others):
        signature = f"{method.name} passes validation, and is given another method's speculator"
        yield Violation("fail-open", _DISPATCH, signature, f"{signature}: {chosen}")


def is_let_through(trial: Trial[EngineCase], method: Method) -> Iterator[Violation]:
    """For a method's plainest case. An unknown method may want more, so there the name must be the cause."""
    outcome = trial.outcome
    if not (method.has_speculator and outcome.verdict == "refused" and outcome.error):
        return
    if method.name in KNOWN_METHODS or _REFUSES_THE_NAME.search(outcome.message):
        signature = f"{method.name} has a speculator, and is refused"
        yield Violation(
            "inconsistent",
            outcome.error.where,
            signature,
            f"{signature}: {outcome.message}",
            severity="outage",
        )


def is_refused_only_for_what_was_asked(trial: Trial[EngineCase]) -> Iterator[Violation]:
    """vLLM derives the drafter's config from the target's, defaults included, and validates it again."""
    outcome, error = trial.outcome, trial.outcome.error
    if not (error and outcome.verdict == "refused" and outcome.stage == "build"):
        return
    words = set(re.findall(r"\w+", outcome.message.replace("-", "_")))
    asked = {name.rpartition(".")[2].replace("-", "_") for name in trial.case.options}
    settings = {name.rpartition(".")[2] for name in outcome.facts.get("settings", ())}
    blamed = settings.intersection(re.findall(r"^(\w+)=", outcome.message))
    if error.file.startswith("vllm/config/") and blamed and not words & asked:
        signature = f"a drafter is refused over {min(blamed)}, which vLLM itself set"
        yield Violation(
            "inconsistent", error.where, signature, f"{signature}: {outcome.message}", severity="outage"
        )


def does_not_crash(trial: Trial[EngineCase], control: EngineCase | None) -> Iterator[Violation]:
    """`control` is the plain case, where the draft is only our guess. If that fails, so did the guess."""
    if trial.outcome.verdict == "crashed" and (control is None or trial.run(control).verdict == "accepted"):
        yield from runs_to_the_end(trial)


def draft_setting_takes_effect(trial: Trial[EngineCase]) -> Iterator[Violation]:
    """Two values of a setting must not build the very same drafter, unless a warning names the setting."""
    setting, built = trial.case.draft_config.get(VARIED), trial.outcome.facts.get("drafter")
    if not setting or not built or any(setting.rpartition(".")[2] in line for line in trial.outcome.warnings):
        return
    if trial.run(with_setting_changed(trial.case)).facts.get("drafter") == built:
        signature = f"{trial.case.options.get(METHOD)} ignores `{setting}` in the draft's config.json"
        yield Violation(
            "ignored-option", _DISPATCH, signature, f"{signature}: two values build the same drafter"
        )
