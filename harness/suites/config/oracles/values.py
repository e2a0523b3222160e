"""The oracles for values. Each compares two runs that must agree, and says how they do not."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import get_args

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.values import (
    BETWEEN_RUNS,
    NOT_FINITE,
    BreachOfFeature,
    Gap,
    RunFacts,
    distances,
    widest,
)
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.engine.case import EngineCase, Exercise
from vllm_harness.strategies.engine.requests import USUAL_REQUESTS, Request
from vllm_harness.strategies.engine.runs import without_speed_options


def _has_answers(outcome: Outcome) -> bool:
    return (outcome.verdict, outcome.stage) == ("accepted", "run")


def _told(what: str, gap: Gap | None) -> str | None:
    if gap is None or gap["size"] <= gap["allowed"]:
        return None
    size = "a value that is not finite" if gap["size"] >= NOT_FINITE else f"{gap['size']:.3g}"
    place = f"request {gap['request']}, from position {gap['position']}"
    return f"{what} by {size}, where {gap['allowed']:.3g} is allowed ({place})"


def against_reference(facts: RunFacts) -> str | None:
    return _told("vLLM and transformers differ", facts["gaps"].get("reference"))


def prefill_against_decode(facts: RunFacts) -> str | None:
    return _told("decoding and a prefill of the same text differ", facts["gaps"].get("prefill"))


def among_neighbours(facts: RunFacts) -> str | None:
    return _told("a request alone and among the others differs", facts["gaps"].get("alone"))


def greedy_takes_the_best(facts: RunFacts) -> str | None:
    return _told("a greedy token misses vLLM's own best", facts["gaps"].get("greedy"))


def with_an_image(facts: RunFacts) -> str | None:
    return _told("vLLM and transformers differ on an image", facts["gaps"].get("image"))


def after_an_exercise(facts: RunFacts) -> str | None:
    told = (_told(f"an answer changes after {name}", facts["gaps"].get(name)) for name in get_args(Exercise))
    return next(filter(None, told), None)


def against_plain_options(trial: Trial[EngineCase], facts: RunFacts) -> str | None:
    """Weights that are seeded in place depend on how they are split, so those keep their ranks."""
    twin = without_speed_options(trial.case, keep_ranks=bool(facts["no_reference"]))
    if twin == trial.case or not _has_answers(outcome := trial.run(twin)):
        return None
    rows = map(distances, facts["answers"], facts_of(RunFacts, outcome)["answers"], facts["tied"])
    allowed = facts["tolerance"] * (1 if facts["no_reference"] else BETWEEN_RUNS)
    return _told(
        "options that should change only speed move the answer", widest(dict(enumerate(rows)), allowed)
    )


def broken_features(requests: Sequence[Request], breaches: Sequence[BreachOfFeature]) -> Iterator[Violation]:
    """Yield one violation for each way in which a feature of sampling does not do what it says."""
    firsts = {(item["feature"], item["cause"]): item for item in reversed(breaches)}
    for (feature, cause), breach in firsts.items():
        request = requests[breach["request"]]
        message = f"{feature} is not honoured: {breach['message']}, in a request of {request.describe()}"
        where = f"vllm/sampling_params.py:SamplingParams.{feature}"
        yield Violation("mismatch", where, cause, message, by_features=True, severity="wrong-output")


def wrong_output(trial: Trial[EngineCase]) -> Iterator[Violation]:
    """One finding for all that disagrees, since one defect trips several comparisons."""
    if not _has_answers(trial.outcome):
        return
    facts = facts_of(RunFacts, trial.outcome)
    within = [
        check(facts)
        for check in (prefill_against_decode, among_neighbours, greedy_takes_the_best, after_an_exercise)
    ]
    mismatch = against_reference(facts) or with_an_image(facts)
    # A second engine is costly, and two runs that each agree with the reference agree with each other.
    if not any(within) and (mismatch or facts["no_reference"]):
        within.append(against_plain_options(trial, facts))
    if facts["misuses"]:  # the logits were garbage, which is no fault of the feature that shows it
        within += [breach["message"] for breach in facts["breaches"][:1]]
    if not (mismatch or any(within)):
        # They are judged from the logits, so those must be right.
        yield from broken_features(trial.case.requests or USUAL_REQUESTS, facts["breaches"])
        return
    first = next(iter(facts["gaps"].values()))
    parts = [*facts["misuses"], *filter(None, (*within, mismatch))]
    parts += [f"the first layer to part from the reference is {first['layer']}"] if first["layer"] else []
    cause = re.sub(r"\d+ words.*", "another way", facts["misuses"][0]) if facts["misuses"] else "wrong output"
    yield Violation(
        "mismatch",  # whichever comparisons tell, which change as the case shrinks
        first["where"],
        cause,
        "; ".join(parts),
        by_features=not facts["misuses"],
        severity="wrong-output",
    )
