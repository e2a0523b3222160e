"""What each kind of case measures. A handler writes one of these records, and the oracles read it."""

from __future__ import annotations

from typing import TypeVar, cast

from vllm_harness.errors import HarnessError
from vllm_harness.records.outcome import Outcome

Facts = TypeVar("Facts")


def facts_of(kind: type[Facts], outcome: Outcome) -> Facts:
    """`kind` is a TypedDict. An oracle knows from the stage and the verdict which it can ask for."""
    if missing := sorted(vars(kind)["__required_keys__"] - outcome.facts.keys()):
        ending = f"{outcome.verdict} at {outcome.stage}"
        raise HarnessError(f"internal error: a case that was {ending} lacks the facts {', '.join(missing)}")
    return cast(Facts, outcome.facts)
