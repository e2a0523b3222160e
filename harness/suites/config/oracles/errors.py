"""Oracles about how vLLM says no."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import RUNNING_STAGES
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import is_ordinary
from vllm_harness.strategies.engine.option_context import can_be_built
from vllm_harness.strategies.engine.profiles import PROFILES, deepened

_FILES_FOLLOWED = 4


def holds_at_real_depth(trial: Trial[EngineCase]) -> bool:
    """Our profiles have two to four layers, and no real model has. What rests on that is our doing."""
    case, error = trial.case, trial.outcome.error
    if (
        trial.outcome.stage == "config"
        or case.model not in PROFILES
        or not (changes := deepened(case.target_json))
    ):
        return True
    again = trial.run(case.replace(model_config=case.model_config | changes))
    if trial.outcome.stage in RUNNING_STAGES:  # a deeper model that no longer fits is no evidence against it
        return again.verdict != "accepted"
    return again.verdict == "unsupported" or (again.error and again.error.where) == (error and error.where)


def crash(trial: Trial[EngineCase]) -> Iterator[Violation]:
    """An internal error where a message is due. Once the model runs, validation has failed open."""
    outcome, error = trial.outcome, trial.outcome.error
    if outcome.verdict != "crashed" or not error:
        return
    if outcome.stage in RUNNING_STAGES:
        violation = Violation.at("fail-open", error, f"the engine builds, and then {outcome.message}")
    else:
        refuses_badly = outcome.stage == "config" and not is_ordinary(trial.case)
        violation = Violation.at("crash", error, outcome.message, "rough-edge" if refuses_badly else "outage")
    if trial.wanted(violation) and holds_at_real_depth(trial):
        yield violation


def assert_guard(trial: Trial[EngineCase]) -> Iterator[Violation]:
    """Input that only an `assert` refuses. It is run again without asserts, to see that nothing else does."""
    case, outcome, error = trial.case, trial.outcome, trial.outcome.error
    if outcome.verdict != "refused" or not error or error.statement != "assert":
        return
    message = f"refused only by an assert, so it passes under python -O: {outcome.message}"
    violation = Violation("assert-guard", error.where, error.template, message)
    if not (trial.wanted(violation) and holds_at_real_depth(trial)):
        return
    buildable = all(map(can_be_built, (*case.options, *case.env)))
    optimized = case.replace(upto="build" if buildable or outcome.stage != "config" else "config")
    while (
        outcome.error and outcome.error.statement == "assert" and len(optimized.optimized) < _FILES_FOLLOWED
    ):
        optimized = optimized.replace(optimized=(*optimized.optimized, outcome.error.file))
        outcome = trial.run(optimized)
    if outcome.verdict in ("accepted", "crashed"):
        yield violation
