"""The `bad-advice` oracle: do what a refusal says, and see whether it helps."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.code_options import is_code_option, is_code_variable
from vllm_harness.strategies.command_line import from_words
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.plain import Json

_VERB = (
    r"\b(?:use|using|set|setting|try|pass|passing|add|specify|run with|re-?run with|switch to|launch with)\b"
)
# From the verb to the end of its sentence. "Do not set" and "cannot use" state a limit; they are no remedy.
_ADVICE = re.compile(
    rf"(?:^|[.;,:]\s+|\b(?:please|or|can|by|to)\s+)(?:either\s+)?{_VERB}(.*?)(?=[.;]\s|\.?$)", re.I | re.S
)
_FLAG = re.compile(r"(?<![\w-])(--[a-z][\w-]*(?:\.\w+)*|-cc\.\w+)(?:[= ]['\"`]?([\w<{][\w.]*(?<!\.)))?")
_OTHER_WAY = re.compile(r"\bor (?:drop|remove|unset|omit|disable|lower|reduce|increase|install|upgrade)\b")
_VARIABLE = re.compile(r"\b(VLLM_\w+)=(\w+)")
_PROSE = re.compile(
    r"to|or|and|for|with|without|instead|if|when|in|on|at|is|so|as|the|a|flag|option|only|explicitly|[<{].*|[A-Z]"
)


@dataclass(frozen=True)
class Remedy:
    name: str
    value: Json
    is_variable: bool = False

    def apply(self, case: EngineCase) -> EngineCase:
        if self.is_variable:
            return case.replace(env=case.env | {self.name: self.value})
        return case.with_options({self.name: self.value})

    def __str__(self) -> str:
        if self.is_variable:
            return f"{self.name}={self.value}"
        return {"True": f"--{self.name}", "False": f"--no-{self.name}"}.get(
            repr(self.value), f"--{self.name} {self.value}"
        )


def remedies_in(message: str) -> list[Remedy]:
    """The flags and switches that a message tells the user to set."""
    remedies = []
    for advice in _ADVICE.findall(re.sub(r"(?i)(\bset(?:ting)? `?--[\w.-]+)`? to ", r"\1 ", message)):
        advice = re.split(r"\b(?:without|instead of|remove|unset|drop|omit|when|with)\b", advice)[0]
        for flag, value in _FLAG.findall(advice):
            options, _ = from_words([flag] if not value or _PROSE.fullmatch(value) else [flag, value])
            remedies += [Remedy(name, item) for name, item in options.items() if not is_code_option(name)]
        variables = [pair for pair in _VARIABLE.findall(advice) if not is_code_variable(*pair)]
        remedies += [Remedy(name, value, is_variable=True) for name, value in variables]
    return remedies


def bad_advice(trial: Trial[EngineCase]) -> Iterator[Violation]:
    outcome, error = trial.outcome, trial.outcome.error
    if outcome.verdict != "refused" or not error or error.exception == "UsageError":
        return
    remedies = remedies_in(outcome.message)
    if _OTHER_WAY.search(outcome.message):  # we cannot follow it, so we cannot say that no remedy works
        return
    if not remedies or not trial.wanted(Violation("bad-advice", error.where, error.template, "")):
        return
    if complaint := _complaint(trial, remedies):
        yield Violation("bad-advice", error.where, error.template, f"{outcome.message} But {complaint}")


def _complaint(trial: Trial[EngineCase], remedies: list[Remedy]) -> str | None:
    """A message may offer choices, or steps that go together, so it is bad only if no reading of it works."""
    case = trial.case.replace(upto="config" if trial.outcome.stage == "config" else trial.case.upto)
    attempts = [(remedy, trial.run(remedy.apply(case))) for remedy in remedies]
    for remedy, outcome in attempts:
        if _is_usage_error(outcome) and f"unrecognized arguments: --{remedy.name}" in outcome.message:
            return f"there is no flag --{remedy.name}."
    complaints = [_dead_end(trial, remedy, outcome) for remedy, outcome in attempts]
    if not all(complaints):
        return None
    if len(remedies) > 1:
        for remedy in remedies:
            case = remedy.apply(case)
        if not _dead_end(trial, remedies[-1], trial.run(case)):
            return None
    return complaints[0]


def _is_usage_error(outcome: Outcome) -> bool:
    return outcome.error is not None and outcome.error.exception == "UsageError"


def _dead_end(trial: Trial[EngineCase], remedy: Remedy, outcome: Outcome) -> str | None:
    first, second = trial.outcome.error, outcome.error
    if outcome.verdict != "refused" or not first or not second or _is_usage_error(outcome):
        return None  # after a usage error, it is our reading of the prose that was wrong
    if (second.where, second.template) == (first.where, first.template):
        return f"with {remedy} the refusal is the same."
    words = re.sub(r"[-_ ]", "", outcome.message.lower())
    names_it = re.sub(r"[-_]", "", remedy.name.rpartition(".")[2].lower()) in words
    leads_on = any(other.name != remedy.name for other in remedies_in(outcome.message))
    if (
        not names_it
        or leads_on
        or isinstance(remedy.value, bool)
        or str(remedy.value).lower() not in outcome.message.lower()
    ):
        return None
    return f"{remedy} is refused in turn: {outcome.message}"
