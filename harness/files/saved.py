"""The cases in a JSON file of any command: findings, changes, and the result of `try`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from vllm_harness.errors import HarnessError
from vllm_harness.files.reading import FINDINGS_FORMAT, decode, read_json, versioned
from vllm_harness.records.change import Change
from vllm_harness.records.finding import Finding
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.suite_names import CHANGE_SUITES
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import suggestion


@dataclass(frozen=True)
class Tried:
    case: Case
    outcome: Outcome
    id: str = "try"

    @property
    def suite(self) -> str:
        return self.case.SUITE


Saved = Finding | Change | Tried
S = TypeVar("S", bound=Saved)


def read_saved(path: Path, ids: Sequence[str] = ()) -> list[Saved]:
    """Those with the given ids, or else all that are neither known nor set apart. Never empty."""
    data = versioned(path, read_json(path), FINDINGS_FORMAT)
    findings = decode(list[Finding], data.get("findings", []), path, "findings")
    changes = decode(list[Change], data.get("changes", []), path, "changes")
    tried: list[Saved] = []
    if "case" in data and "outcome" in data:
        tried.append(decode(Tried, {"case": data["case"], "outcome": data["outcome"]}, path))
    if ids:
        set_apart = decode(list[Change], data.get("set_apart", []), path, "set_apart")
        everything: list[Saved] = [*findings, *changes, *set_apart, *tried]
        by_id = {item.id: item for item in everything}
        for unknown in (name for name in ids if name not in by_id):
            raise HarnessError(f"{path} has nothing with the id {unknown!r}; {suggestion(unknown, by_id)}")
        return with_workers([by_id[name] for name in dict.fromkeys(ids)], path)
    new: list[Saved] = [finding for finding in findings if not finding.known]
    new += changes
    # A `try` with findings is a record of wrong behaviour, so those stand for it.
    if saved := new or [*findings] or tried:
        return with_workers(saved, path)
    raise HarnessError(f"{path} holds no finding, no change and no result of `try`")


def with_workers(saved: Sequence[S], path: Path) -> list[S]:
    """Leave out lost fixes and failing tests, which are no cases for a worker. Something must be left."""
    if kept := [item for item in saved if item.suite not in CHANGE_SUITES]:
        return kept
    raise HarnessError(
        f"{path} has only lost fixes or failing tests; to see one again, run the command under its `replay`"
    )


def read_releases(path: Path) -> dict[str, str]:
    """The versions of a diff's base and head, if both are plain releases."""
    data = read_json(path)
    sides = {"base": data.get("base"), "head": data.get("target")}
    names = {side: str(target.get("name")) for side, target in sides.items() if isinstance(target, dict)}
    return names if sum(bool(re.fullmatch(r"\d+(\.\d+)+", name)) for name in names.values()) == 2 else {}
