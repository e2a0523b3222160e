"""What a derived config's failure proves. By itself nothing: no checkpoint may have such a config."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from vllm_harness.records.finding import Kind, Violation
from vllm_harness.records.outcome import RUNNING_STAGES, ErrorSite, Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.models.case import ModelCase
from vllm_harness.suites.config.oracles.values import wrong_output

Run = Callable[[Case], Outcome]

# Code that cannot be right, whatever the config holds.
_SLIP = re.compile(
    r"NameError|SyntaxError|AttributeError: (module 'vllm|"
    r"'(?!\w*Config|NoneType|[a-z]+'|\w*(?<!MultiModal)(?<!Logits)Processor|\w*Tokenizer)\w+' object has no)"
)


def established(case: ModelCase, outcome: Outcome, run: Run, run_on_base: Run | None) -> Outcome:
    """An error that may be the derived config's own is `unsupported`, as is a run with no reference.

    Wrong values are never the config's: vLLM has accepted it, and transformers says what it means.
    """
    if (
        case.varied
        and run_on_base
        and _differs(case, outcome, run)
        and _differs(case, run_on_base(case), run_on_base)
    ):
        return _gap(case, outcome, "its derived config gives other values than transformers, on the base too")
    if not (failure := _failure(case, outcome, run)):
        if outcome.verdict == "accepted" and (reason := outcome.facts.get("no_reference")):
            return _gap(case, outcome, f"it is not compared, since {reason}")
        if outcome.verdict == "accepted" and case.is_a_draft:
            loaded = outcome.facts["settings"].get("speculative_config.draft_model_config.architecture")
            if loaded not in (case.model, f"DFlash{case.model}"):  # vLLM adds that to a name that lacks it
                return _gap(case, outcome, f"vLLM drafts with {loaded} in its place")
        return _gap(case, outcome, outcome.message) if outcome.verdict == "unsupported" else outcome
    if not case.is_plain:
        plain = established(case.plain(), run(case.plain()), run, run_on_base)
        return plain if plain.verdict == "unsupported" else outcome
    if case.like_a_checkpoint or _SLIP.match(outcome.message):
        return outcome
    if (
        run_on_base
        and (before := run_on_base(case)).verdict == "accepted"
        and not _failure(case, before, run_on_base)
    ):
        return outcome
    return _gap(case, outcome, f"its derived config {failure}")


def _failure(case: ModelCase, outcome: Outcome, run: Run) -> str:
    if outcome.verdict in ("refused", "crashed"):
        return f"ends at {outcome.stage}, in {(outcome.error or ErrorSite('')).where}: {outcome.message}"
    # transformers may name a weight otherwise than the published checkpoints do.
    unfilled = next(never_filled(Trial(case, outcome, run)), None)
    return f"is not loaded whole: {unfilled.message}" if unfilled else ""


def _differs(case: ModelCase, outcome: Outcome, run: Run) -> bool:
    return any(differs(Trial(case, outcome, run)))


def _gap(case: ModelCase, outcome: Outcome, cause: str) -> Outcome:
    message = f"{case.title} at {case.upto}: {' '.join(cause.split())[:300]}"
    facts = (
        {} if outcome.verdict != "accepted" else outcome.facts
    )  # its output can still be compared with a base
    return Outcome("unsupported", outcome.stage, message, outcome.error, chosen=outcome.chosen, facts=facts)


def never_filled(trial: Trial[ModelCase]) -> Iterator[Violation]:
    """The checkpoint is the one that transformers writes for this config, so it has every weight."""
    if trial.outcome.verdict == "accepted" and (names := trial.outcome.facts.get("unfilled")):
        kinds = ", ".join(sorted({re.sub(r"\.\d+\.", ".N.", name) for name in names})[:4])
        where = (
            trial.outcome.facts["gaps"]["prefill"]["where"]
            if "prefill" in trial.outcome.facts["gaps"]
            else ""
        )
        message = f"the checkpoint never filled {kinds}"
        yield Violation(
            "mismatch", where or "worker", message, message, by_features=True, severity="wrong-output"
        )


def differs(trial: Trial[ModelCase]) -> Iterator[Violation]:
    """A weight that was never filled explains any difference."""
    if not (trial.outcome.facts.get("unfilled") or trial.outcome.facts.get("no_reference")):
        yield from wrong_output(trial)


def does_not_serve(trial: Trial[ModelCase]) -> Iterator[Violation]:
    """Options may be refused. The model itself may not, once its config is known to be sound."""
    case, outcome = trial.case, trial.outcome
    if outcome.error and (outcome.verdict == "crashed" or (outcome.verdict == "refused" and case.is_plain)):
        kind: Kind = "fail-open" if outcome.stage in RUNNING_STAGES else "crash"
        message = f"{case.model} ends at {outcome.stage}: {outcome.message}"
        yield Violation.at(kind, outcome.error, message, "outage")
