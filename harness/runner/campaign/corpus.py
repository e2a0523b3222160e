"""The smallest case seen for each behaviour. A resumed search runs them again, to learn what it once knew.

Hypothesis's example database stores draws, not cases. The engine strategy is read off the target, so one new
option there gives every stored draw another meaning (benchmarks/shrinking).
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.case import Case


@dataclass(frozen=True)
class Entry:
    case: Case
    shows: tuple[str, ...]
    seconds: float


def behaviours(case: Case, outcome: Outcome) -> list[str]:
    """Free of values, so that a corpus stops growing."""
    if outcome.verdict == "unsupported":
        return []
    if outcome.error:
        return [f"{outcome.verdict} at {outcome.error.where}:{outcome.error.line}"]
    taken = [*case.features(), *(f"{name} {value}" for name, value in outcome.chosen.items())]
    return [f"{outcome.verdict} at {outcome.stage} with {item}" for item in taken]


class Corpus:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._best: dict[str, tuple[str, Case, float]] = {}  # by behaviour: a case's key, itself and its cost
        for entry in entries:
            self._best |= dict.fromkeys(entry.shows, (entry.case.key(), entry.case, entry.seconds))
        self.changed = False

    def add(self, case: Case, outcome: Outcome, seconds: float) -> None:
        key = case.key()
        for behaviour in behaviours(case, outcome):
            kept = self._best.get(behaviour)
            if kept is None or len(key) < len(kept[0]):
                self._best[behaviour] = key, case, round(seconds, 3)
                self.changed = True

    def entries(self) -> list[Entry]:
        """Cheapest first, since a resumed search may not have time for all."""
        shown: dict[str, list[str]] = {}
        for behaviour, (key, _, _) in sorted(self._best.items()):
            shown.setdefault(key, []).append(behaviour)
        kept = ((self._best[shows[0]], tuple(shows)) for shows in shown.values())
        entries = (Entry(case, shows, seconds) for (_, case, seconds), shows in kept)
        return sorted(entries, key=lambda entry: entry.seconds)
