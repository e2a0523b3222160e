"""The folder of `fuzz --out`. Each file is replaced whole, so a kill at any moment leaves it readable."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import filelock

from vllm_harness.errors import HarnessError
from vllm_harness.files.findings import read_findings
from vllm_harness.files.reading import FORMAT, decode, read_json, versioned
from vllm_harness.files.reports import read_report
from vllm_harness.files.writing import write_atomically
from vllm_harness.records.finding import Finding, FindingId
from vllm_harness.records.report import Report
from vllm_harness.reports.json_report import report_to_json
from vllm_harness.runner.campaign.corpus import Entry
from vllm_harness.runner.campaign.shard import case_digest
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import to_plain

T = TypeVar("T")

_STATE = "campaign.json"


@dataclass
class Position:
    """How far one suite has got."""

    scope: str  # the options that choose its cases
    round: int = 0
    seed: int | None = None  # of that round, once it has begun
    done: list[str] = dataclasses.field(default_factory=list)  # digests of the cases of it that have run


class Campaign:
    """Anyone may read it. To write, hold `locked()`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.findings_folder = self.folder / "findings"
        self._fixed_folder = self.folder / "fixed"

    @contextlib.contextmanager
    def locked(self) -> Iterator[Campaign]:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise HarnessError(
                f"another run is using {self.folder}; give each its own --out, and merge them with `report`"
            ) from None
        with lock:
            self.state()  # a newer format is refused before anything is touched
            for pattern in (f".{_STATE}", "findings/.*", "corpus/.*", "sightings/*/.*"):
                for remnant in self.folder.glob(f"{pattern}.*.partial"):
                    remnant.unlink()
            yield self

    def state(self) -> tuple[Report, dict[str, Position]] | None:
        """The counts and positions last written. The files under findings/ may be ahead of them."""
        path = self.folder / _STATE
        if not path.exists():
            return None
        report = read_report(path)
        return report, decode(dict[str, Position], report.extra.pop("positions", {}), path, "positions")

    def write_state(self, report: Report, positions: dict[str, Position]) -> None:
        document = report_to_json(report) | {"positions": to_plain(positions)}
        write_atomically(self.folder / _STATE, json.dumps(document) + "\n")

    def report(self) -> Report:
        """The campaign so far, whether it has ended, is running or was killed."""
        if (state := self.state()) is None:
            raise HarnessError(f"{self.folder} is not a campaign folder: it has no {_STATE}")
        report = dataclasses.replace(state[0], findings=self.findings())
        if waiting := len(list(self.folder.glob("sightings/*/[!.]*.json"))):
            report.problems.append(
                f"{self.folder} has failing cases that are not yet shrunk ({waiting}); resume it"
            )
        return report

    def findings(self) -> list[Finding]:
        return _findings_in(self.findings_folder)

    def fixed_findings(self) -> list[Finding]:
        return _findings_in(self._fixed_folder)

    def mark_fixed(self, finding: Finding) -> None:
        if (path := self.findings_folder / f"{finding.id}.json").exists():
            self._fixed_folder.mkdir(exist_ok=True)
            path.replace(self._fixed_folder / path.name)

    def mark_reproduced(self, finding: Finding, present_id: str) -> None:
        """Drop its other files, now that it has been saved under the id that it has on this target."""
        (self._fixed_folder / f"{finding.id}.json").unlink(missing_ok=True)
        if present_id != finding.id:
            (self.findings_folder / f"{finding.id}.json").unlink(missing_ok=True)

    def sightings(self, suite: str) -> list[Case]:
        return [_read(path, "case", Case) for path in _files(self.folder / "sightings" / suite)]

    def add_sighting(self, suite: str, case: Case) -> None:
        _write(self._sighting_path(suite, case), "case", case)

    def drop_sighting(self, suite: str, case: Case) -> None:
        self._sighting_path(suite, case).unlink(missing_ok=True)

    def corpus(self, suite: str) -> list[Entry]:
        path = self.folder / "corpus" / f"{suite}.json"
        return _read(path, "entries", list[Entry]) if path.exists() else []

    def write_corpus(self, suite: str, entries: Sequence[Entry]) -> None:
        _write(self.folder / "corpus" / f"{suite}.json", "entries", entries)

    def failing_cases(self, suites: Sequence[str]) -> list[Case]:
        saved = [item.case for item in (*self.findings(), *self.fixed_findings()) if item.suite in suites]
        return saved + [case for suite in suites for case in self.sightings(suite)]

    def _sighting_path(self, suite: str, case: Case) -> Path:
        return self.folder / "sightings" / suite / f"{case_digest(case)}.json"


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.json"))


def _findings_in(folder: Path) -> list[Finding]:
    findings = []
    for path in _files(folder):
        findings += (own := read_findings(path))
        if [finding.id for finding in own] != [path.stem] or not FindingId.parse(path.stem):
            raise HarnessError(f"{path}: expected one finding, whose id is the name of the file")
    return findings


def _read(path: Path, key: str, kind: type[T]) -> T:
    return decode(kind, versioned(path, read_json(path)).get(key), path, key)


def _write(path: Path, key: str, value: object) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, key: to_plain(value)}) + "\n")
