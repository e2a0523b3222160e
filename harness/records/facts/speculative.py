"""The facts of run, verify and distribution cases. Only an accepted case has any."""

from typing import TypedDict

from vllm_harness.records.facts.outputs import Sketch
from vllm_harness.records.facts.values import BreachOfFeature


class ServedRequest(TypedDict):
    greedy: bool
    tokens: list[int]
    finished: bool
    limit: int
    stop_token: int | None
    # For each token inside the vocabulary, by the reference and given those before it:
    best: list[int]
    leads: list[float]  # of the best over the second best
    shortfalls: list[float]  # of the token behind the best


class Fit(TypedDict):
    draws: int
    log_ratios: dict[str, float]  # of each rival explanation against the claimed distribution


class RunFacts(TypedDict):
    requests: list[ServedRequest]
    output_likelihoods: Fit
    seen: dict[str, int]  # how often each event really happened, such as "preemptions"
    near_tie: float  # in logits: what rounding can explain
    where: str  # the speculator's class, or else the runner's
    outputs: list[Sketch]
    with_features: int  # how many of the case's `sampled` requests were judged
    breaches: list[BreachOfFeature]


class LogitGap(TypedDict):
    prefix: int
    draft: int
    gap: float


class Acceptance(TypedDict):
    expected: int
    accepted: int
    lead: float


class DrafterFacts(RunFacts):
    """Of a run that had a speculator, and finished every request."""

    logit_gaps: list[LogitGap]
    acceptances: list[Acceptance]
    draft_likelihoods: Fit
    stray_tokens: list[int]
    foreign_blocks: list[int]
    position_offsets: list[int]
    step_offsets: list[int]


class VerifiedRow(TypedDict):
    drafts: list[int]
    emitted: list[int]
    best: list[int]  # the target's choice at each step
    possible: list[bool]  # for each emitted token


class VerifyFacts(TypedDict):
    rows: list[VerifiedRow]


class DistributionFacts(TypedDict):
    transitions: list[list[int]]  # for each live token, the counts of what followed it
    strays: int  # rounds that emitted nothing, or a token that is not live
    first_drafts_accepted: int
