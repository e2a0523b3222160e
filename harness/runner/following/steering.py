"""Chooses, of the cases that a suite draws, those most like the ones that came nearest to the change."""

from __future__ import annotations

import collections
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence

from vllm_harness.inside.places import Place, Statement
from vllm_harness.runner.following.record import key_of
from vllm_harness.runner.following.watching import WatchedSession
from vllm_harness.strategies.case import Case

_WORD = re.compile(r"[a-z0-9_]{3,}")
_NEAREST = 30
_MENTION_WEIGHT = 2


class Compass:
    """Without `goals`, it points at the changed statements that have not run, or once all have, at all."""

    def __init__(self, session: WatchedSession, goals: Sequence[Statement] = ()) -> None:
        self._session, reach = session, session.reach
        self._in_files = reach.in_files([goal.place.file for goal in goals] or session.edits.files)
        goals = goals or session.not_run() or session.edits.statements
        ways = {place for goal in goals for place in _way_to(goal.place)}
        if any(goal.place.is_kernel for goal in goals):
            ways |= {step for user in session.edits.kernel_users for step in _way_to(user)}
        self._on_the_way = reach.known_of(place.number for place in ways)
        self._words = {word for goal in goals for word in _words_around(goal)}

    def closeness(self, key: str) -> tuple[int, bool]:
        """How many places on the way a case has entered, and whether it called into a changed file."""
        seen = self._session.seen.get(key) or self._session.seen.get(f" {key.rpartition(' ')[2]}")
        entered = seen.trace.own if seen and seen.trace else self._session.reach.entered(key)
        return (entered & self._on_the_way).bit_count(), bool(entered & self._in_files)

    def mentions(self, case: Case) -> int:
        return len(_words_of(" ".join(case.traits())) & self._words)

    def aimed(
        self, suite: str, tried: dict[str, Case], drawn: Sequence[Case], rng: random.Random
    ) -> list[Case]:
        """New cases, the most promising first. `tried` has those whose reach is known, by their keys."""
        closeness = {key: self.closeness(key) for key in tried}
        best = max(closeness.values(), default=(0, False))
        near = [tried[key] for key in tried if any(best) and closeness[key] == best]
        near = rng.sample(near, min(len(near), _NEAREST))
        usual = _shares(rng.sample(list(tried.values()), min(len(tried), 10 * _NEAREST)))
        weights = {trait: share - usual.get(trait, 0) for trait, share in _shares(near).items()}
        new = {key: case for case in drawn if (key := key_of(suite, case)) not in tried}

        def promise(case: Case) -> float:
            return sum(weights.get(trait, 0) for trait in case.traits()) + _MENTION_WEIGHT * self.mentions(
                case
            )

        return sorted(new.values(), key=promise, reverse=True)


def _way_to(place: Place) -> Iterator[Place]:
    """From the place out to the start of its function."""
    while place.parent:
        yield place
        if place.is_entry:
            return
        place = place.parent


def _words_around(statement: Statement) -> set[str]:
    conditions = (
        item.text for item in statement.around if item.text.startswith(("if", "elif", "while", "case"))
    )
    return _words_of(" ".join([statement.text, *conditions])) - {
        "true",
        "false",
        "none",
        "model",
        "config",
        "self",
    }


def _words_of(text: str) -> set[str]:
    return set(_WORD.findall(text.lower().replace("-", "_")))


def _shares(cases: Iterable[Case]) -> dict[str, float]:
    traits = [case.traits() for case in cases]
    return {
        trait: count / len(traits) for trait, count in collections.Counter(itertools.chain(*traits)).items()
    }
