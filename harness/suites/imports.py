"""The one oracle that judges every case of every suite."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.records.finding import Violation
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.case import Case


def modules_import(trial: Trial[Case]) -> Iterator[Violation]:
    ending = trial.outcome.error
    for failure in trial.outcome.import_failures:
        site = failure.site
        if not (ending and trial.outcome.verdict == "crashed" and ending.where == site.where):
            yield Violation.at("crash", site, f"{failure.module} cannot be imported: {failure.message}")
