"""A difference in behaviour between two targets, once it is shrunk and confirmed."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm_harness.errors import HarnessError
from vllm_harness.records.outcome import Verdict
from vllm_harness.records.report import Report
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import DataError, Table, from_plain

ChangeKind = Literal[
    "newly-accepted",
    "newly-refused",
    "newly-crashes",
    "result",
    "output",
    "choice",
    "setting",
    "stage",
    "no-longer-crashes",
    "option",
    "wording",
]
KINDS_IN_ORDER: tuple[ChangeKind, ...] = typing.get_args(ChangeKind)
SET_APART: tuple[ChangeKind, ...] = ("option", "wording")  # shown, and of no weight in the exit status


@dataclass(frozen=True)
class Side:
    """What one target did with the case."""

    verdict: Verdict
    stage: str
    message: str = ""
    where: str = ""
    exception: str = ""
    chosen: dict[str, str] = field(default_factory=dict)  # only those that changed
    facts: dict[str, Any] = field(default_factory=dict)  # likewise
    faults: tuple[str, ...] = ()  # what oracles saw in a kernel's or a run's result

    @property
    def values(self) -> Table:
        facts = {name: value for name, value in self.facts.items() if name != "settings"}
        return {**self.chosen, **facts, **self.facts.get("settings", {})}


@dataclass(frozen=True)
class OutputChange:
    size: float  # the widest difference that was seen, such as between two log-probabilities
    layer: str  # the first that differs; or the result itself, if no layer does
    is_rounding: bool


@dataclass(frozen=True)
class Change:
    id: str
    kind: ChangeKind
    suite: str
    summary: str
    case: Case
    base: Side
    head: Side
    replay: str = ""
    acknowledged: str = ""  # the reason, if a file says that the change was meant
    output: OutputChange | None = None
    cause: str = ""  # a sentence that names the hunk
    advisory: bool = False  # it comes from `check`, which no change fails

    @property
    def is_open(self) -> bool:
        return self.kind not in SET_APART and not self.acknowledged

    @property
    def fails_gate(self) -> bool:
        return self.is_open and not self.advisory

    def to_json(self) -> Table:
        sides = {"base": dataclasses.asdict(self.base), "head": dataclasses.asdict(self.head)}
        return (
            vars(self)
            | sides
            | {"case": self.case.to_json(), "output": vars(self.output) if self.output else None}
        )


def in_order(changes: Iterable[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: (KINDS_IN_ORDER.index(change.kind), change.summary, change.id))


def changes_of(report: Report) -> list[Change]:
    """A report keeps them as plain JSON, so that it reads back and merges like any other."""
    try:
        stored = [
            from_plain(list[Change], report.extra.get(key, []), key) for key in ("changes", "set_apart")
        ]
    except DataError as error:
        raise HarnessError(f"the report cannot be shown: {error}") from None
    return in_order(stored[0] + stored[1])
