"""Known lists: open defects that are shown and do not fail a run, and what is expected to be unsupported."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from vllm_harness.files.reading import FINDINGS_FORMAT, decode, read_toml, versioned
from vllm_harness.records.finding import FindingId, Outage, Severity
from vllm_harness.records.suite_names import SEARCH_SUITES
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import suggestion


@dataclass(frozen=True)
class KnownFinding:
    id: str
    suite: str
    reason: str
    case: Case
    affects: str = ""  # who can be hit
    upstream: tuple[int, ...] = ()
    severity: Severity | None = None  # in place of the one that the oracle gives
    needs: tuple[str, ...] | None = None  # patterns of traits, in place of those of its case
    reachable: bool = True
    same_as: str = ""  # the id of the entry that stands for its root cause
    made_up: bool = False  # it needs a config that no published model has
    outage: Outage = ""
    before: str = ""  # the first release that has the fix
    # Format 1 did not ask for a shrunk case, so what such an entry needs is found by trying.
    shrunk: bool = True

    def __post_init__(self) -> None:
        if not FindingId.parse(self.id):
            raise ValueError(f"{self.id!r} is not a finding's id; copy it from the report")
        check_release("before", self.before)
        _check_entry(self.suite, self.reason, self.needs or ())


@dataclass(frozen=True)
class ExpectedGap:
    """Something that the harness is known to be unable to test."""

    cause: str  # a pattern for the start of the cause that a report gives
    reason: str
    suite: str = ""  # any, if empty
    needs: tuple[str, ...] = ()  # patterns of traits that the case must have
    before: str = ""  # the first release on which it is no longer expected

    def __post_init__(self) -> None:
        if re.match(_compiled(self.cause), "\0"):
            raise ValueError(f"the cause {self.cause!r} would excuse anything; copy one from the report")
        check_release("before", self.before)
        _check_entry(self.suite or SEARCH_SUITES[0], self.reason, self.needs)


@dataclass(frozen=True)
class KnownList:
    finding: tuple[KnownFinding, ...] = ()
    unsupported: tuple[ExpectedGap, ...] = ()

    def __add__(self, other: KnownList) -> KnownList:
        return KnownList(self.finding + other.finding, self.unsupported + other.unsupported)


NOTHING_KNOWN = KnownList()


def check_suite(name: str) -> None:
    if name not in SEARCH_SUITES:
        raise ValueError(f"unknown suite {name!r}; {suggestion(name, SEARCH_SUITES)}")


def check_release(key: str, release: str) -> None:
    """Every target would count as later than what is no number, and a check would be off everywhere."""
    if release and not re.match(r"v?\d+\.\d", release):
        raise ValueError(f"{key} is {release!r}; it must be a release number, such as '0.35.0'")


def _check_entry(suite: str, reason: str, needs: Sequence[str]) -> None:
    check_suite(suite)
    if not reason.strip():
        raise ValueError("the reason is empty")
    for need in needs:
        _compiled(need)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None


def built_in_list() -> Path:
    return Path(str(resources.files("vllm_harness.golden") / "known.toml"))


def read_known(path: Path) -> KnownList:
    data = read_toml(path)
    known = decode(KnownList, versioned(path, data, FINDINGS_FORMAT), path)
    if data["format"] != 1:
        return known
    return KnownList(tuple(replace(entry, shrunk=False) for entry in known.finding), known.unsupported)


def known_lists(choices: Sequence[str]) -> list[Path]:
    """The files that `--known` stands for: ours and the user's, and ours not if one choice is "none"."""
    users = [Path(choice) for choice in choices if choice != "none"]
    return users if "none" in choices else [built_in_list(), *users]
