"""What an oracle sees, and the finding that it becomes once shrunk and confirmed."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from vllm_harness.records.outcome import ErrorSite
from vllm_harness.strategies.case import Case

Kind = Literal[
    "fail-open",
    "ignored-option",
    "crash",
    "assert-guard",
    "bad-advice",
    "inconsistent",
    "mismatch",
    "out-of-bounds",
    "regression",
    "lost-fix",
    "test-failure",
]
Severity = Literal["wrong-output", "outage", "rough-edge"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # the worst first
Outage = Literal["", "serving", "start", "late-refusal"]  # its sort, if a known list says
Cause = tuple[str, str, str, str]

# For an oracle that names none. A golden's or a test's is the worst, so that `--fail-on` hides none.
_USUAL_SEVERITY: dict[Kind, Severity] = {
    **dict.fromkeys(("mismatch", "out-of-bounds", "regression", "lost-fix", "test-failure"), "wrong-output"),
    **dict.fromkeys(("fail-open", "crash"), "outage"),
    **dict.fromkeys(("ignored-option", "assert-guard", "bad-advice", "inconsistent"), "rough-edge"),
}
_LAYER_NUMBER = re.compile(r"(?<=[A-Za-z_]\.)\d+\b")  # as in model.layers.3.mlp
_ID = re.compile(r"([a-z-]+)-([0-9a-f]{4})-([0-9a-f]{8})(?:-([0-9a-f]{6}))?")


class FindingId(NamedTuple):
    """The parts are hashed apart, so that a defect is still recognised once moved or reworded."""

    kind: str
    place: str
    cause: str
    detail: str = ""  # tells apart defects that share the rest; ids of format 1 have none

    @classmethod
    def parse(cls, text: str) -> FindingId | None:
        return cls(*match.groups("")) if (match := _ID.fullmatch(text)) else None

    def __str__(self) -> str:
        return "-".join(filter(None, self))


@dataclass(frozen=True)
class Violation:
    """One wrong thing about one case."""

    kind: Kind
    where: str  # "vllm/path.py:function", or a golden's name
    signature: str  # the cause, free of values and line numbers; it must not change while the case shrinks
    message: str
    by_features: bool = False  # the signature is too coarse to name a cause: add the shrunk case's features
    expression: str = ""  # the source of the operation that failed, where the signature is only its error
    severity: Severity | None = None  # None for the kind's usual one

    @classmethod
    def at(cls, kind: Kind, site: ErrorSite, message: str, severity: Severity | None = None) -> Violation:
        return cls(kind, site.where, site.template, message, expression=site.expression, severity=severity)

    @property
    def cause(self) -> Cause:
        """Return what failures of one defect share. Which layer a message names is no part of it."""
        return self.kind, self.where, _LAYER_NUMBER.sub("{}", self.signature), self.expression

    def identity(self, case: Case, *, own_way: bool = False) -> FindingId:
        """With `own_way`, what the case needs is part of it, since another case has this cause already."""
        features = sorted(case.features()) if self.by_features else []
        details = [self.expression, "needs", *sorted(case.needs())] if own_way else [self.expression]
        return FindingId(
            self.kind,
            _digest(self.where)[:4],
            _digest(self.signature, *features)[:8],
            _digest(*details)[:6] if self.expression or own_way else "",
        )

    def id_for(self, case: Case) -> str:
        return str(self.identity(case))


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Finding:
    id: str
    kind: Kind
    suite: str
    summary: str
    where: str
    known: bool
    case: Case
    replay: str = ""  # a command that runs the case again
    reason: str = ""  # from the known list
    severity: Severity | None = None  # None stands for the kind's usual one, and is replaced by it
    reachable: bool = True  # False if no caller in vLLM can produce the case, so that it is no defect yet
    root_cause: str = ""  # the id of the known entry that stands for it
    made_up: bool = False  # it needs a config that no published model has
    outage: Outage = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "severity", severity_of(self.kind, self.severity))

    @property
    def rank(self) -> int:
        """0 for the worst."""
        return SEVERITIES.index(severity_of(self.kind, self.severity))


def severity_of(kind: Kind, stated: Severity | None) -> Severity:
    return stated or _USUAL_SEVERITY[kind]


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (not finding.reachable, finding.rank, finding.id))
