"""Which part of `check` a shard runs."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from vllm_harness.runner.campaign.shard import Shard
from vllm_harness.runner.session import Session
from vllm_harness.strategies.case import Case

_GOLDEN_MINUTES = 4.0


class Division:
    """The suites lie end to end, each as long as it takes, and every shard gets an equal stretch. So a shard
    starts few kinds of worker. A case's place depends on that case alone, so no two machines disagree on it.
    """

    def __init__(self, session: Session, suites: Sequence[str], shard: Shard) -> None:
        self._session, self._shard = session, shard
        self._stretches: dict[str, tuple[float, float]] = {}
        self._total = 0.0
        for name in sorted(suites):
            length = _GOLDEN_MINUTES if name == "golden" else session.suite(name).CHECK_MINUTES
            self._stretches[name] = self._total, length
            self._total += length

    def touches(self, suite: str) -> bool:
        if not self._is_divisible(suite):
            return self._shard_at(suite, 0.5) == self._shard.index
        return self._shard_at(suite, 0) <= self._shard.index <= self._shard_at(suite, 1)

    def holds(self, suite: str, case: Case) -> bool:
        if not self._is_divisible(suite):
            return self.touches(suite)
        digest = hashlib.sha256(self._session.suite(suite).kin(case).encode()).digest()
        return self._shard_at(suite, int.from_bytes(digest[:4]) / 2**32) == self._shard.index

    def _is_divisible(self, suite: str) -> bool:
        return suite != "golden" and self._session.suite(suite).IS_DIVISIBLE

    def _shard_at(self, suite: str, share: float) -> int:
        start, length = self._stretches[suite]
        return min(self._shard.count, 1 + int((start + share * length) / self._total * self._shard.count))
