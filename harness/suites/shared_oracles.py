"""The oracles that judge every case of every suite."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.gpu.log import fault_cause, fault_message
from vllm_harness.records.finding import Violation
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.case import Case


def modules_import(trial: Trial[Case]) -> Iterator[Violation]:
    ending = trial.outcome.error
    for failure in trial.outcome.import_failures:
        site = failure.site
        if not (ending and trial.outcome.verdict == "crashed" and ending.where == site.where):
            yield Violation.at("crash", site, f"{failure.module} cannot be imported: {failure.message}")


def launches_stay_in_bounds(trial: Trial[Case]) -> Iterator[Violation]:
    """Report what a GPU lets a kernel do in silence."""
    if trial.outcome.verdict == "accepted" and not getattr(trial.case, "odd_config", False):
        for fault in trial.outcome.facts.get("kernel_faults", ()):
            yield Violation("out-of-bounds", fault["where"], fault_cause(fault), fault_message(fault))


SHARED_ORACLES = (modules_import, launches_stay_in_bounds)
