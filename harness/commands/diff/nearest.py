"""Orders a diff's cases by what `check --since` has recorded of the code that each one runs."""

from __future__ import annotations

import random
from collections.abc import Sequence

from vllm_harness.commands.follow.reach import Nearness, key_of
from vllm_harness.commands.follow.steering import Compass
from vllm_harness.commands.follow.watching import WatchedSession
from vllm_harness.strategies.case import Case


class NearestFirst:
    def __init__(self, session: WatchedSession, seed: int) -> None:
        self._session, self._rng = session, random.Random(seed)
        self._tried: dict[str, dict[str, Case]] = {}

    def fixed(self, suite: str, cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
        """Those that may reach the change, and those that cannot."""
        keyed = [(key_of(suite, case), case) for case in cases]
        self._tried.setdefault(suite, {}).update(keyed)
        ranked = sorted(
            ((self._session.reach.nearness(key), case) for key, case in keyed), key=lambda item: item[0]
        )
        apart = [case for nearness, case in ranked if nearness == Nearness.APART]
        return [case for _, case in ranked[: len(ranked) - len(apart)]], apart

    def drawn(self, suite: str, cases: Sequence[Case]) -> list[Case]:
        tried = self._tried.setdefault(suite, {})
        aimed = Compass(self._session).aimed(suite, tried, cases, self._rng)
        tried.update((key_of(suite, case), case) for case in aimed)
        return aimed
