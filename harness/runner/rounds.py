"""The order of a search: the suite's first rounds, then random ones in turn with its other fixed cases."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from vllm_harness.strategies.case import Case
from vllm_harness.suites.base import Suite


class Rounds:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite

    def fixed(self, number: int) -> Sequence[Case] | None:
        """None for a round that is drawn."""
        if (later := number - self._suite.FIRST_ROUNDS) < 0:
            return self._suite.first_round(number)
        if later % 2 == 0 or later >= 2 * self._suite.SLICES:
            return None
        size = -(-len(self._later) // self._suite.SLICES)
        return self._later[later // 2 * size :][:size]

    def drawn(self, number: int, seed: int) -> Sequence[Case]:
        later = number - self._suite.FIRST_ROUNDS
        return self._suite.fuzz_cases(seed, later - min(later // 2, self._suite.SLICES))

    def covers_check(self, rounds_done: int) -> bool:
        return rounds_done >= self._suite.FIRST_ROUNDS + 2 * self._suite.SLICES

    @functools.cached_property
    def _later(self) -> list[Case]:
        first = {case.key() for n in range(self._suite.FIRST_ROUNDS) for case in self._suite.first_round(n)}
        return [case for case in self._suite.later_cases() if case.key() not in first]
