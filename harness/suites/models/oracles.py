"""What a derived config's failure proves. By itself nothing: no checkpoint may have such a config."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from vllm_harness.records.finding import Kind, Violation
from vllm_harness.records.outcome import RUNNING_STAGES, ErrorSite, Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.models.case import ModelCase

Run = Callable[[Case], Outcome]

# Code that cannot be right, whatever the config holds.
_SLIP = re.compile(
    r"NameError|SyntaxError|AttributeError: (module 'vllm|'(?!\w*Config|NoneType|[a-z]+')\w+' object has no)"
)


def established(case: ModelCase, outcome: Outcome, run: Run, run_on_base: Run | None) -> Outcome:
    """A failure that may be the derived config's own becomes `unsupported`."""
    if outcome.verdict not in ("refused", "crashed"):
        return outcome
    if not case.is_plain:
        plain = run(case.plain())
        if plain.verdict == "accepted" or established(case.plain(), plain, run, run_on_base) is plain:
            return outcome
        outcome = plain
    elif (
        case.like_a_checkpoint
        or _SLIP.match(outcome.message)
        or (run_on_base and run_on_base(case).verdict == "accepted")
    ):
        return outcome
    return Outcome("unsupported", outcome.stage, _cause(case, outcome), outcome.error, chosen=outcome.chosen)


def _cause(case: ModelCase, outcome: Outcome) -> str:
    site = outcome.error or ErrorSite("")
    reason = " ".join(outcome.message.split())[:120]
    return f"{case.model}: its derived config ends at {outcome.stage}, in {site.where}: {reason}"


def does_not_serve(trial: Trial[ModelCase]) -> Iterator[Violation]:
    """Options may be refused. The model itself may not, once its config is known to be sound."""
    case, outcome = trial.case, trial.outcome
    if outcome.error and (outcome.verdict == "crashed" or (outcome.verdict == "refused" and case.is_plain)):
        kind: Kind = "fail-open" if outcome.stage in RUNNING_STAGES else "crash"
        message = f"{case.model} ends at {outcome.stage}: {outcome.message}"
        yield Violation.at(kind, outcome.error, message, "outage")
