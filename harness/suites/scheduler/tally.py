"""What the traces of a run did, and which statements of vLLM they ran."""

from __future__ import annotations

import collections

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.scheduler import TraceFacts
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.plain import Table
from vllm_harness.strategies.scheduler.case import Trace

_SHOWN = ("steps", "requests", "prefix hits", "preemptions", "accepted drafts", "loads")


class Tally:
    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._statements: dict[str, int] = {}
        self._run: dict[str, int] = collections.defaultdict(int)
        self._refused: set[str] = set()  # features
        self._played: set[str] = set()

    def add(self, trial: Trial[Trace]) -> None:
        outcome = trial.outcome
        if outcome.verdict == "refused":
            self._refused |= trial.case.features()
        if outcome.verdict == "accepted":
            facts = facts_of(TraceFacts, outcome)
            self._played |= trial.case.features()
            self._counts.update(facts["counts"])
            for file, lines in facts["lines"].items():
                self._statements[file] = int(lines["statements"], 16)
                self._run[file] |= int(lines["run"], 16)

    def always_refused(self) -> list[str]:
        return sorted(self._refused - self._played)

    def notes(self) -> Table:
        if not self._statements:
            return {}
        run, total = (sum(map(int.bit_count, bits.values())) for bits in (self._run, self._statements))
        return {
            "lines": [
                ", ".join(f"{self._counts[name]:,} {name}" for name in _SHOWN),
                f"ran {run:,} of the {total:,} statements ({run / total:.0%}) in the scheduler, "
                "the block pool and the cache managers",
            ],
            "counts": dict(sorted(self._counts.items())),
            "largest_line_coverage": run / total,
            "largest_line_coverage_by_file": {
                file: self._run[file].bit_count() / bits.bit_count()
                for file, bits in self._statements.items()
            },
        }
