"""From differences to changes: one for each cause, shrunk and confirmed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from vllm_harness.records.change import KINDS_IN_ORDER, SET_APART, Change
from vllm_harness.records.events import ChangeConfirmed, Listener
from vllm_harness.runner.comparing.behaviour import portable
from vllm_harness.runner.comparing.describing import change_of
from vllm_harness.runner.comparing.differences import Difference
from vllm_harness.runner.comparing.outputs import results_of
from vllm_harness.runner.comparing.pair import Comparison, Pair
from vllm_harness.runner.shrinking import shrink
from vllm_harness.strategies.case import Case

_ENGINE_STEPS = 8
_FRUITLESS_TRIES = 3  # for one cause: sightings that shrank to a known change, or that did not repeat


@dataclass(frozen=True)
class _Explanation:
    rank: int
    features: frozenset[str] = frozenset()
    change: Change | None = None


def _rank(difference: Difference) -> int:
    return KINDS_IN_ORDER.index(difference.kind)


class Grouping:
    """Use it from one thread. The result depends on the order of the comparisons, and on the time left."""

    def __init__(self, pair: Pair, overdue: Callable[[], bool], listener: Listener) -> None:
        self._pair, self._overdue, self._listener = pair, overdue, listener
        self._explained: dict[tuple[tuple[str, ...], str], list[_Explanation]] = collections.defaultdict(list)
        self._fruitless: collections.Counter[tuple[object, ...]] = collections.Counter()
        self._seen: dict[str, list[Difference]] = {}
        self._changes: dict[str, Change] = {}
        self.unsteady: dict[tuple[str, ...], str] = {}  # causes that a fresh process did not repeat

    @property
    def changes(self) -> list[Change]:
        return list(self._changes.values())

    def process(self, suite: str, comparisons: Iterable[Comparison]) -> None:
        sightings = []
        for comparison in comparisons:
            self._seen[comparison.case.key()] = comparison.differences
            sightings += [(comparison, difference) for difference in comparison.differences]
        sightings.sort(key=lambda sighting: (_rank(sighting[1]), len(sighting[0].case.features())))
        for comparison, difference in sightings:
            if self._is_new(comparison.case, difference):
                self._settle(suite, comparison, difference)

    def _is_new(self, case: Case, difference: Difference) -> bool:
        if self._fruitless[_tally_key(difference)] >= _FRUITLESS_TRIES:
            return False
        return not any(
            known.rank <= _rank(difference) and (not known.features or known.features <= case.features())
            for known in self._explained.get((difference.cause, difference.variant), ())
        )

    def _settle(self, suite: str, sighted: Comparison, difference: Difference) -> None:
        if difference.kind in SET_APART:  # it cannot fail the gate, so it is worth no more runs
            self._record(suite, sighted, [difference])
            return
        shrunk = self._shrunk(suite, sighted.case, difference)
        if not self._is_new(shrunk, _like(difference, self._differences(shrunk)) or difference):
            if difference.by_features:
                self._fruitless[_tally_key(difference)] += 1
            else:
                self._explain(sighted.case, difference, None)
            return
        first = sighted if shrunk == sighted.case else self._pair.compare(shrunk)
        for comparison in (first,) if first is sighted else (first, sighted):
            if found := self._confirmed(comparison, difference):
                self._record(suite, comparison, found)
                return
        self._fruitless[_tally_key(difference)] += 1
        self.unsteady[difference.cause] = (
            f"{change_of(suite, sighted, [difference]).summary} [{sighted.case.describe()}]"
        )

    def _shrunk(self, suite: str, case: Case, difference: Difference) -> Case:
        def still_differs(candidate: Case) -> bool:
            return _like(difference, self._differences(candidate)) is not None

        steps = self._pair.head.suite(suite).SHRINK_STEPS
        is_costly = getattr(case, "upto", "config") != "config"  # each step then starts two engines
        return shrink(case, still_differs, min(steps, _ENGINE_STEPS) if is_costly else steps, self._overdue)

    def _differences(self, case: Case) -> list[Difference]:
        if (key := case.key()) not in self._seen:
            self._seen[key] = self._pair.compare(case).differences
        return self._seen[key]

    def _confirmed(self, first: Comparison, difference: Difference) -> list[Difference]:
        """The difference if a fresh process repeats it, with the new values that changed along with it."""
        if (own := _like(difference, first.differences)) is None:
            return []
        again = self._pair.compare(first.case, fresh=True)
        steady = [item for item in first.differences if _repeats(item, first, again)]
        if own not in steady:
            return []
        if own.place is None:
            return [own]
        return sorted((item for item in steady if item.place and self._is_new(first.case, item)), key=_rank)

    def _record(self, suite: str, comparison: Comparison, found: Sequence[Difference]) -> None:
        change = change_of(suite, comparison, found)
        for difference in found:
            self._explain(comparison.case, difference, change)
            self.unsteady.pop(difference.cause, None)
        if self._changes.setdefault(change.id, change) is change and change.kind not in SET_APART:
            self._listener(ChangeConfirmed(change.id, change.summary))

    def _explain(self, case: Case, difference: Difference, change: Change | None) -> None:
        """A weightier sign of a cause takes the place of a lighter one, such as a new guard's wording."""
        known = self._explained[difference.cause, difference.variant]
        for lighter in known:
            if change and lighter.change and lighter.rank > _rank(difference):
                self._changes.pop(lighter.change.id, None)
        features = case.features() if difference.by_features else frozenset()
        known.append(_Explanation(_rank(difference), features, change))


def _tally_key(difference: Difference) -> tuple[object, ...]:
    return difference.kind, difference.cause, difference.variant


def _like(wanted: Difference, found: Iterable[Difference]) -> Difference | None:
    return next((item for item in found if (item.kind, item.cause) == (wanted.kind, wanted.cause)), None)


def _repeats(difference: Difference, first: Comparison, again: Comparison) -> bool:
    """A port or a time stamp differs between the targets every time, but never in the same way."""
    if _like(difference, again.differences) is None:
        return False
    if difference.kind == "output":
        sides = ((first.base, again.base), (first.head, again.head))
        return all(results_of(one.outcome) == results_of(other.outcome) for one, other in sides)
    return (place := difference.place) is None or all(
        portable(repr(one.value(place))) == portable(repr(other.value(place)))
        for one, other in ((first.base, again.base), (first.head, again.head))
    )
