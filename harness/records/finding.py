"""What an oracle sees, and the finding that it becomes once shrunk and confirmed."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from typing import Literal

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
]


@dataclass(frozen=True)
class Violation:
    """One wrong thing about one case."""

    kind: Kind
    where: str  # "vllm/path.py:function", or a golden's name
    signature: str  # the cause, free of values and line numbers; it must not change while the case shrinks
    message: str
    by_features: bool = False  # the signature is too coarse to name a cause: add the shrunk case's features

    @property
    def cause(self) -> tuple[str, str, str]:
        return self.kind, self.where, self.signature

    def id_for(self, case: Case) -> str:
        """KIND-PLACE-CAUSE, hashed apart so that a defect is still recognised once moved or reworded."""
        features = sorted(case.features()) if self.by_features else []
        return f"{self.kind}-{_digest(self.where)[:4]}-{_digest(self.signature, *features)[:8]}"


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


def is_finding_id(text: str) -> bool:
    return bool(re.fullmatch(r"[a-z-]+-[0-9a-f]{4}-[0-9a-f]{8}", text))


def same_defect(first_id: str, second_id: str) -> bool:
    """Whether two ids that one case gave on two targets share their kind, and their place or their cause."""
    first, second = first_id.rsplit("-", 2), second_id.rsplit("-", 2)
    return first[0] == second[0] and (first[1] == second[1] or first[2] == second[2])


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
