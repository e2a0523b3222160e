"""Oracles for kernel cases. The worker measures, since the tensors are there; these name what it saw."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.kernel import KernelFacts, OwnKernelFacts, Subject
from vllm_harness.records.finding import Kind, Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.operator.case import OperatorCase

AnyCase = KernelCase | OperatorCase


def matches_reference(trial: Trial[AnyCase]) -> Iterator[Violation]:
    return _fault(trial, "reference", "mismatch")


def keeps_inputs(trial: Trial[AnyCase]) -> Iterator[Violation]:
    return _fault(trial, "inputs", "out-of-bounds")


def relation_holds(trial: Trial[AnyCase]) -> Iterator[Violation]:
    return _fault(trial, "relation", "inconsistent")


def stays_in_bounds(trial: Trial[AnyCase]) -> Iterator[Violation]:
    if (site := trial.outcome.error) and site.exception == "OutOfBounds":
        yield Violation("out-of-bounds", site.where, site.template, trial.outcome.message, by_features=True)


def runs(trial: Trial[AnyCase]) -> Iterator[Violation]:
    """A case keeps the preconditions of vLLM's callers, so even an error raised on purpose is a crash."""
    if (site := trial.outcome.error) and site.exception != "OutOfBounds":
        yield Violation.at("crash", site, trial.outcome.message)


ORACLES = (runs, stays_in_bounds, matches_reference, keeps_inputs, relation_holds)


def _faults(outcome: Outcome) -> dict[Subject, str]:
    return facts_of(KernelFacts, outcome)["faults"] if outcome.verdict == "accepted" else {}


def _fault(trial: Trial[AnyCase], subject: Subject, kind: Kind) -> Iterator[Violation]:
    if subject in (faults := _faults(trial.outcome)):
        where = _culprit(trial, subject)
        yield Violation(kind, where, subject, faults[subject], by_features=True, severity="wrong-output")


def _culprit(trial: Trial[AnyCase], subject: Subject) -> str:
    """The innermost kernel that shows the fault, so that a backend does not report its kernel's bug again."""
    for case in trial.case.on_called_kernels() if isinstance(trial.case, KernelCase) else ():
        if subject in _faults(outcome := trial.run(case)):
            return _culprit(Trial(case, outcome, trial.run), subject)
    spec = trial.case.spec
    return spec.where if spec else facts_of(OwnKernelFacts, trial.outcome)["declared"]["where"]
