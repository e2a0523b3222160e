"""Gives each changed function its turn at cases that were made for it."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator, Mapping, Sequence

from vllm_harness.inside.places import Statement
from vllm_harness.runner.following.record import key_of
from vllm_harness.runner.following.steering import Compass
from vllm_harness.runner.following.watching import WatchedSession
from vllm_harness.source.subjects import Subjects
from vllm_harness.strategies.case import Case
from vllm_harness.suites.base import Near


class Aiming:
    def __init__(self, session: WatchedSession, seed: int) -> None:
        self._session, self._rng = session, random.Random(seed)
        self._subjects = Subjects(session.edits)
        self._read = functools.cache(self._subjects.read)

    def functions(self) -> list[tuple[str, str]]:
        """By file and name. A kernel that has run on the interpreter is left to the search for its shapes."""
        waiting = set(self._session.not_run())
        return [
            function
            for function, goals in self._subjects.changed.items()
            if not (goals[0].place.is_kernel and waiting.isdisjoint(goals))
        ]

    def round(self, tried: Mapping[str, dict[str, Case]], only: str) -> Iterator[tuple[str, list[Case]]]:
        """A suite and its new cases, for each function. `tried` has each suite's cases, and gains these.

        Each is made only once the one before has run.
        """
        for function in self.functions():
            goals = self._subjects.changed[function]
            name, near = self._nearest(tried, goals)
            if only == name:
                cases = self._session.suite(name).aimed_cases(self._read(*function), near, self._rng)
                if new := {key: case for case in cases if (key := key_of(name, case)) not in tried[name]}:
                    tried[name] |= new
                    yield name, list(new.values())

    def _nearest(self, tried: Mapping[str, dict[str, Case]], goals: Sequence[Statement]) -> tuple[str, Near]:
        """Of suites that came equally near, the one whose source it is. Code that none met is `config`'s."""
        waiting = set(self._session.not_run())
        compass = Compass(self._session, [goal for goal in goals if goal in waiting] or goals)
        ranked = []
        for name, cases in tried.items():
            closeness = {key: compass.closeness(key) for key in cases}
            best = max(closeness.values(), default=(0, False))
            near = Near([cases[key] for key in cases if any(best) and closeness[key] == best], bool(best[0]))
            is_its_source = self._session.suite(name).claims(goals[0].place.file)
            ranked.append(((best, is_its_source, name == "config"), name, near))
        return max(ranked, key=lambda item: item[0])[1:]
