"""A breach is one way in which an answer does not do what its request asked for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from vllm_harness.records.facts.values import BreachOfFeature


class Breach(NamedTuple):
    feature: str  # a field of vLLM's SamplingParams
    message: str
    cause: str = "not honoured"

    def of_request(self, number: int) -> BreachOfFeature:
        return BreachOfFeature(request=number, feature=self.feature, message=self.message, cause=self.cause)


def miscount(feature: str, entries: int, tokens: int) -> Iterator[Breach]:
    """Yield a breach unless there is one entry of log-probabilities for each token."""
    if entries != tokens:
        yield Breach(feature, f"there are {entries} entries for {tokens} tokens", "wrong number of entries")
