"""The rejection sampler emits what the target alone would."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.speculative import DistributionFacts, VerifiedRow, VerifyFacts
from vllm_harness.records.finding import Violation
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, VerifyCase, next_token_odds
from vllm_harness.suites.speculative.oracles.evidence import THRESHOLD, evidence_of_bias

_WHERE = "vllm/v1/worker/gpu/spec_decode/rejection_sampler_utils.py:rejection_sample"


def _mismatch(signature: str, detail: str) -> Violation:
    return Violation("mismatch", _WHERE, signature, f"{signature}: {detail}", by_features=True)


def _greedy_output(drafts: list[int], best: list[int]) -> list[int]:
    """Drafts for as long as they are the target's choice, and then its next choice."""
    agreed = next((step for step, token in enumerate(drafts) if token != best[step]), len(drafts))
    return best[: agreed + 1]


def _rows(trial: Trial[VerifyCase]) -> Iterator[tuple[float, VerifiedRow]]:
    if trial.outcome.verdict == "accepted":
        temperatures = (row.temperature for row in trial.case.rows)
        yield from zip(temperatures, facts_of(VerifyFacts, trial.outcome)["rows"], strict=True)


def greedy_is_exact(trial: Trial[VerifyCase]) -> Iterator[Violation]:
    """Where only one token is possible, sampling must be just as exact. A tie goes to the lowest token."""
    for temperature, row in _rows(trial):
        expected = _greedy_output(row["drafts"], row["best"])
        if (not temperature or trial.case.regime == "certain") and row["emitted"] != expected:
            detail = f"drafts {row['drafts']} gave {row['emitted']}, not {expected}"
            yield _mismatch("verification differs from greedy decoding", detail)


def emits_drafts_and_one_more(trial: Trial[VerifyCase]) -> Iterator[Violation]:
    for temperature, row in _rows(trial):
        if not temperature or trial.case.regime == "certain":
            continue
        emitted, drafts = row["emitted"], row["drafts"]
        detail = f"drafts {drafts} gave {emitted}"
        if not emitted or emitted[:-1] != drafts[: len(emitted) - 1]:
            yield _mismatch("the output is not some drafts and one more token", detail)
        elif not all(row["possible"]):
            yield _mismatch("a token is outside the vocabulary, or at -inf", detail)


def transition_groups(trial: Trial[DistributionCase]) -> list[tuple[list[int], list[float]]]:
    """For each token: the counts of what followed it, and the target's odds for that."""
    counts = facts_of(DistributionFacts, trial.outcome)["transitions"]
    return [(row, next_token_odds(trial.case.target, n)) for n, row in enumerate(counts) if any(row)]


def output_is_unbiased(trial: Trial[DistributionCase]) -> Iterator[Violation]:
    if trial.outcome.verdict != "accepted":
        return
    groups = transition_groups(trial)
    if strays := facts_of(DistributionFacts, trial.outcome)["strays"]:
        yield _mismatch("a token is outside the vocabulary, or at -inf", f"in {strays} rounds")
    elif sum(evidence_of_bias(*group) for group in groups) >= THRESHOLD:
        counts, odds = max(groups, key=lambda group: evidence_of_bias(*group))
        seen = ", ".join(f"{count / sum(counts):.3f}" for count in counts)
        detail = f"{sum(counts)} draws gave ({seen}), where it has ({', '.join(f'{p:.3f}' for p in odds)})"
        yield _mismatch("the output does not follow the target's distribution", detail)


def accepts_as_often_as_it_can(trial: Trial[DistributionCase]) -> Iterator[Violation]:
    """A sampler that refuses every draft is unbiased too, and of no use."""
    case = trial.case
    if trial.outcome.verdict != "accepted" or (case.mode != "standard" and case.steps > 1):
        return  # a block is judged as a whole, so its first draft has no rate of its own
    accepted = facts_of(DistributionFacts, trial.outcome)["first_drafts_accepted"]
    target, draft = next_token_odds(case.target, 0), next_token_odds(case.draft, 0)
    if not case.probabilistic:
        draft = [float(token == draft.index(max(draft))) for token in range(len(draft))]
    rate = sum(map(min, target, draft))
    odds = (rate, 1 - rate)
    if 0.01 < rate < 0.99 and evidence_of_bias((accepted, case.samples - accepted), odds) >= THRESHOLD:
        detail = f"{accepted / case.samples:.3f} of first drafts, where the overlap is {rate:.3f}"
        yield _mismatch("drafts are accepted at the wrong rate", detail)
