"""With speculation, an engine says what its target model would have said alone."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.speculative import RunFacts, ServedRequest
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.speculative.case import RunCase
from vllm_harness.suites.config.oracles.values import broken_features
from vllm_harness.suites.speculative.oracles.evidence import proven_rival


def near_tie(outcome: Outcome) -> float:
    return facts_of(RunFacts, outcome)["near_tie"]


def requests_of(outcome: Outcome) -> list[ServedRequest]:
    return facts_of(RunFacts, outcome)["requests"] if outcome.verdict == "accepted" else []


def runs_to_the_end(trial: Trial[Case]) -> Iterator[Violation]:
    """vLLM may refuse to start. Once it has started, any error is a defect."""
    outcome, error = trial.outcome, trial.outcome.error
    if error and outcome.verdict == "crashed":
        if outcome.stage == "run" and error.statement == "raise":
            yield Violation.at("fail-open", error, f"it started, then failed: {outcome.message}")
        else:
            outside = error.exception == "OutOfBounds"
            yield Violation.at("out-of-bounds" if outside else "crash", error, outcome.message)
    elif isinstance(trial.case, RunCase) and not all(item["finished"] for item in requests_of(outcome)):
        where = facts_of(RunFacts, outcome)["where"]
        yield Violation("crash", where, "stall", "the engine stalls: a request never finishes")


def run_mismatch(outcome: Outcome, signature: str, detail: str) -> Violation:
    return Violation("mismatch", facts_of(RunFacts, outcome)["where"], signature, f"{signature}: {detail}")


def _first_wrong_token(outcome: Outcome) -> str | None:
    for number, request in enumerate(requests_of(outcome)):
        for index, token in enumerate(request["tokens"]):
            if index == len(request["best"]):
                return f"token {index} of request {number} is {token}, outside the vocabulary"
            if request["greedy"] and (shortfall := request["shortfalls"][index]) > near_tie(outcome):
                best = request["best"][index]
                return (
                    f"token {index} of request {number} is {token}, and {best} is better by {shortfall:.3g}"
                )
    return None


def greedy_output_is_the_models(trial: Trial[RunCase]) -> Iterator[Violation]:
    """Each token is judged given those before it, so a near tie excuses only itself."""
    if wrong := _first_wrong_token(trial.outcome):
        plain = trial.run(trial.case.without_speculation()) if trial.case.speculates else trial.outcome
        if also := _first_wrong_token(plain):
            yield run_mismatch(plain, "with no speculation, greedy output differs from transformers'", also)
        else:
            yield run_mismatch(trial.outcome, "greedy output differs from transformers'", wrong)


def greedy_output_is_as_without_speculation(trial: Trial[RunCase]) -> Iterator[Violation]:
    if (
        not trial.case.against_plain
        or trial.outcome.verdict != "accepted"
        or _first_wrong_token(trial.outcome)
    ):
        return
    plain = trial.run(trial.case.without_speculation())
    pairs = zip(requests_of(trial.outcome), requests_of(plain), strict=False)
    for number, (ours, theirs) in enumerate(pairs):
        decided = next(
            (index for index, lead in enumerate(ours["leads"]) if lead <= near_tie(trial.outcome)), None
        )
        if ours["greedy"] and ours["tokens"][:decided] != theirs["tokens"][:decided]:
            detail = f"request {number} gives {ours['tokens']} with it, and {theirs['tokens']} without"
            yield run_mismatch(trial.outcome, "speculation changes greedy output", detail)
            return


def stops_where_asked(trial: Trial[RunCase]) -> Iterator[Violation]:
    for number, request in enumerate(requests_of(trial.outcome)):
        tokens, stop = request["tokens"], request["stop_token"]
        expected = min(request["limit"], tokens.index(stop) + 1 if stop in tokens else request["limit"])
        if request["finished"] and len(tokens) != expected:
            detail = f"request {number} has {len(tokens)} tokens, not {expected}"
            yield run_mismatch(trial.outcome, "the output ends in the wrong place", detail)
            return


def sampled_output_is_the_models(trial: Trial[RunCase]) -> Iterator[Violation]:
    """With a run's few tokens this sees only a gross bias. The sampler's own cases see finer ones."""
    fit = facts_of(RunFacts, trial.outcome)["output_likelihoods"] if requests_of(trial.outcome) else None
    if fit and (rival := proven_rival(fit["log_ratios"])):
        detail = f"{fit['draws']} tokens fit {rival} far better"
        yield run_mismatch(trial.outcome, "sampled output does not follow the model's distribution", detail)


def features_are_honoured(trial: Trial[RunCase]) -> Iterator[Violation]:
    if trial.outcome.verdict == "accepted":
        yield from broken_features(trial.case.sampled, facts_of(RunFacts, trial.outcome)["breaches"])
