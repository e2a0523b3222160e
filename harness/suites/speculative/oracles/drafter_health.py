"""Verification hides a broken drafter: the output stays right, and only slows. These look at the drafter."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.speculative import DrafterFacts, LogitGap
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.speculative.case import PLAIN_OPTIONS, RunCase
from vllm_harness.suites.speculative.oracles.evidence import proven_rival
from vllm_harness.suites.speculative.oracles.losslessness import near_tie, requests_of, run_mismatch

_NARROW_MISS = 3  # near ties


def drafter_of(outcome: Outcome) -> DrafterFacts | None:
    """None if the run had no drafter, or did not reach its end: other oracles judge those."""
    ended = outcome.verdict == "accepted" and all(request["finished"] for request in requests_of(outcome))
    return facts_of(DrafterFacts, outcome) if ended and "speculator" in outcome.chosen else None


def drafts_are_in_the_vocabulary(trial: Trial[RunCase]) -> Iterator[Violation]:
    if (facts := drafter_of(trial.outcome)) and (strays := facts["stray_tokens"]):
        signature = "a draft token is outside the vocabulary"
        message = f"{signature}: the target's embedding has no row {strays[0]}"
        yield Violation("out-of-bounds", facts["where"], signature, message)


def writes_only_its_own_blocks(trial: Trial[RunCase]) -> Iterator[Violation]:
    if (facts := drafter_of(trial.outcome)) and (blocks := facts["foreign_blocks"]):
        signature = "the drafter writes KV outside the blocks of its requests"
        message = f"{signature}: block {blocks[0]}; does num_lookahead_tokens cover every draft?"
        yield Violation("out-of-bounds", facts["where"], signature, message)


def positions_follow_the_sequence(trial: Trial[RunCase]) -> Iterator[Violation]:
    facts, signature = drafter_of(trial.outcome), "draft positions are out of step"
    if facts and len(offsets := facts["position_offsets"]) > 1:
        detail = f"a token's position less its index in attention takes the values {offsets}, not just one"
        yield run_mismatch(trial.outcome, signature, detail)
    elif facts and (skew := next(filter(None, facts["step_offsets"]), 0)):
        yield run_mismatch(
            trial.outcome, signature, f"a draft sits {skew:+} from the index after the one before"
        )


def _widest_gap(outcome: Outcome) -> LogitGap | None:
    """Return it if it is more than a near tie."""
    facts = drafter_of(outcome)
    worst = max(facts["logit_gaps"] if facts else [], key=lambda item: item["gap"], default=None)
    return worst if worst and worst["gap"] > near_tie(outcome) else None


def logits_equal_a_fresh_prefill(trial: Trial[RunCase]) -> Iterator[Violation]:
    """What a drafter proposes depends on the tokens so far, and not on how they came to it.

    The near tie is measured on the target. In 16 bits a drafter may magnify rounding more, for a rare prompt,
    so a narrow miss must come back with other prompts.
    """
    if not (worst := _widest_gap(trial.outcome)):
        return
    case = trial.case
    may_be_rounding = (PLAIN_OPTIONS | case.options)["dtype"] != "float32" and (
        worst["gap"] < _NARROW_MISS * near_tie(trial.outcome)
    )
    others = (dataclasses.replace(case, seed=case.seed + step) for step in (1, 2))
    if not may_be_rounding or all(_widest_gap(trial.run(other)) for other in others):
        detail = f"by {worst['gap']:.3g}, for draft {worst['draft']} after {worst['prefix']} tokens"
        yield run_mismatch(trial.outcome, "draft logits differ from those of a fresh prefill", detail)


def drafts_follow_their_logits(trial: Trial[RunCase]) -> Iterator[Violation]:
    """Verification trusts that a draft was drawn from its logits, at the request's temperature, by itself."""
    likelihoods = facts["draft_likelihoods"] if (facts := drafter_of(trial.outcome)) else None
    if likelihoods and (rival := proven_rival(likelihoods["log_ratios"])):
        if rival != "shared noise":
            signature = "drafts are not drawn from their logits at the request's temperature"
        else:
            signature = "drafts are drawn with the noise that verification uses"
        yield run_mismatch(trial.outcome, signature, f"{likelihoods['draws']} drafts fit {rival} far better")


def right_drafts_are_accepted(trial: Trial[RunCase]) -> Iterator[Violation]:
    for item in facts["acceptances"] if (facts := drafter_of(trial.outcome)) else ():
        if item["lead"] > near_tie(trial.outcome) and item["accepted"] != item["expected"]:
            detail = f"{item['expected']} were right, and {item['accepted']} were accepted"
            yield run_mismatch(trial.outcome, "scripted drafts are not accepted as scripted", detail)
            return
