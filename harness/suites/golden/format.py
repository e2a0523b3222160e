"""The format of a golden: one TOML file for one regression."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.files.known import check_release, check_suite
from vllm_harness.files.reading import decode, read_toml, versioned
from vllm_harness.records.finding import Severity
from vllm_harness.records.outcome import Verdict
from vllm_harness.strategies.case import Case

USER_FOLDER = "vllm-goldens"


@dataclass(frozen=True)
class Expectation:
    """Every part that is given must hold."""

    verdict: Verdict | None = None
    stage: str | None = None
    exception: str | None = None
    message: tuple[str, ...] = ()  # words of the message, in any letter case; "a|b" is either
    message_lacks: tuple[str, ...] = ()
    warning: tuple[str, ...] = ()  # words of one warning
    speculator: str = ""  # a word of its class's name, which changes from release to release
    chosen: dict[str, str] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # resolved settings and measurements
    clean: bool = False  # no oracle of the suite fires

    def __post_init__(self) -> None:
        if not any(getattr(self, part.name) for part in dataclasses.fields(self)):
            raise ValueError("it expects nothing, so it could never fail")
        if self.verdict == "unsupported":
            raise ValueError("'unsupported' is never a pass, so it cannot be expected")


@dataclass(frozen=True)
class Check:
    title: str
    case: Case
    expect: Expectation
    or_expect: tuple[Expectation, ...] = ()  # other behaviours that are right too
    suite: str | None = None  # whose oracles `clean` means
    needs: tuple[str, ...] = ()  # "vllm/path.py" or "vllm/path.py:Class.member"
    since: str = ""  # the first release that has what it needs, if later ones are meant to keep it
    until: str = ""  # the first release that changes this behaviour on purpose

    def __post_init__(self) -> None:
        if self.suite is not None:
            check_suite(self.suite)
        check_release("since", self.since)
        check_release("until", self.until)


@dataclass(frozen=True)
class Edit:
    file: str
    find: str
    replace: str


@dataclass(frozen=True)
class Revert:
    """A change to the pinned release that brings the bug back."""

    title: str
    reason: str  # words of the failure that it must cause
    edit: tuple[Edit, ...]


@dataclass(frozen=True)
class Proof:
    bad: tuple[str, ...] = ()  # releases on which the golden must fail
    good: str = ""
    reason: str = ""  # words of that failure
    revert: tuple[Revert, ...] = ()


@dataclass(frozen=True)
class _GoldenFile:
    summary: str
    check: tuple[Check, ...]
    upstream: tuple[int, ...] = ()
    proof: Proof = Proof()
    severity: Severity | None = None  # of the regression

    def __post_init__(self) -> None:
        if not self.check:
            raise ValueError("it has no [[check]], so it could never fail")


@dataclass(frozen=True, kw_only=True)
class Golden(_GoldenFile):
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    def loads_code(self) -> tuple[str, ...]:
        return tuple(part for check in self.check for part in check.case.loads_code())


def read_golden(path: Path) -> Golden:
    content = decode(_GoldenFile, versioned(path, read_toml(path)), path)
    return Golden(**vars(content), path=path.absolute())


def built_in_folder() -> Path:
    return Path(str(resources.files("vllm_harness.golden")))


def user_folders(chosen: Sequence[Path], start: Path) -> list[Path]:
    """Those that the user chose, or else the nearest folder with the usual name, if there is one."""
    usual = (folder / USER_FOLDER for folder in (start, *start.parents))
    return list(chosen) or [folder for folder in usual if folder.is_dir()][:1]


def read_goldens(folders: Iterable[Path] = ()) -> list[Golden]:
    """Ours, and those in the user's folders."""
    goldens: dict[str, Golden] = {}
    for folder in dict.fromkeys(path.resolve() for path in (built_in_folder(), *folders)):
        if not folder.is_dir():
            raise HarnessError(f"{folder} is not a folder of goldens")
        for path in sorted(folder.glob("*.[tT][oO][mM][lL]")):
            if path.stem in goldens:
                raise HarnessError(f"{path} has the same name as {goldens[path.stem].path}; rename it")
            if path.name != "known.toml":
                goldens[path.stem] = read_golden(path)
    return list(goldens.values())
