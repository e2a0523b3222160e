"""What a run tells its listeners while it goes. Events may come from any thread."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from vllm_harness.records.finding import Finding
from vllm_harness.records.outcome import Verdict


@dataclass(frozen=True)
class PhaseStarted:
    suite: str
    title: str
    total: int | None = None  # cases, where that is known


@dataclass(frozen=True)
class BudgetSet:
    ends: float  # by `time.monotonic`


@dataclass(frozen=True)
class CaseStarted:
    describe: Callable[[], str]


@dataclass(frozen=True)
class CaseFinished:
    suite: str
    verdict: Verdict | Literal["not run"]


@dataclass(frozen=True)
class StatusChanged:
    suite: str
    status: str  # such as the share of guards reached


@dataclass(frozen=True)
class FindingConfirmed:
    finding: Finding


@dataclass(frozen=True)
class ChangeConfirmed:
    id: str
    summary: str


Event = (
    BudgetSet | PhaseStarted | CaseStarted | CaseFinished | StatusChanged | FindingConfirmed | ChangeConfirmed
)
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener for callers that want no progress."""
