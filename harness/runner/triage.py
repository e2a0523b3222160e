"""From violations to findings: one for each cause, shrunk, confirmed and saved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_harness.files.known import KnownFinding
from vllm_harness.records.events import FindingConfirmed, Listener
from vllm_harness.records.finding import Finding, Violation, same_defect
from vllm_harness.records.outcome import HANG, Outcome
from vllm_harness.records.report import Report
from vllm_harness.runner.saving import save_finding
from vllm_harness.runner.session import Session
from vllm_harness.runner.shrinking import shrink
from vllm_harness.strategies.case import Case

Sighting = tuple[Case, Violation]
Cause = tuple[str, str, str]

_CONFIRMATION_ATTEMPTS = 3
_HANG_SHRINK_STEPS = 4  # each may cost a whole time limit


def finding_of(suite: str, case: Case, violation: Violation, known: KnownFinding | None = None) -> Finding:
    return Finding(
        id=violation.id_for(case),
        kind=violation.kind,
        suite=suite,
        summary=f"{violation.message} [{case.describe()}]",
        where=violation.where,
        known=known is not None,
        case=case,
        reason=known.reason if known else "",
    )


class Triage:
    """Adds one suite's findings to a report."""

    def __init__(
        self, session: Session, suite: str, report: Report, listener: Listener, folder: Path | None = None
    ) -> None:
        self._session, self._suite, self._report = session, suite, report
        self._listener, self._folder = listener, folder
        self._explained: dict[Cause, list[frozenset[str]]] = {}  # the features of each cause's findings
        self._unconfirmed: dict[Cause, int] = {}

    def replay_known(self, entries: Sequence[KnownFinding]) -> None:
        """Learn the id that each pinned case gives on this target, since guards move between releases."""
        for entry, (outcome, violation) in zip(entries, self.retry(entries), strict=True):
            if violation:
                self.record(entry.case, violation, entry)
            elif outcome.verdict == "unsupported":
                self._report.remarks.append(f"known finding {entry.id} was not replayed: {outcome.message}")
            else:
                self._report.fixed.append(entry.id)

    def retry(self, findings: Sequence[Finding | KnownFinding]) -> list[tuple[Outcome, Violation | None]]:
        """The outcome of each one's case, and its defect if that is still there, though moved or reworded."""

        def retry_one(index: int) -> tuple[Outcome, Violation | None]:
            case, wanted = findings[index].case, findings[index].id
            trial, violations = self._session.examine(self._suite, case)
            exact = [item for item in violations if item.id_for(case) == wanted]
            moved = [item for item in violations if same_defect(item.id_for(case), wanted)]
            return trial.outcome, next(iter(exact + moved), None)

        return list(self._session.map(retry_one, [finding.case for finding in findings]).values())

    def wants(self, violation: Violation) -> bool:
        return violation.by_features or violation.cause not in self._explained

    def process(self, sightings: Sequence[Sighting], stop: Callable[[], bool] = lambda: False) -> None:
        """The result depends on the sightings and their order alone, not on which thread is quicker."""
        by_cause: dict[Cause, list[Sighting]] = {}
        for case, violation in sorted(sightings, key=lambda sighting: len(sighting[0].key())):
            if self.wants(violation):
                by_cause.setdefault(violation.cause, []).append((case, violation))
        groups = list(by_cause.values())
        self._session.map(lambda index: self._settle(groups[index]), [group[0][0] for group in groups], stop)

    def record(self, case: Case, violation: Violation, known: KnownFinding | None = None) -> None:
        features = case.features() if violation.by_features else frozenset()
        self._explained.setdefault(violation.cause, []).append(features)
        finding = finding_of(self._suite, case, violation, known)
        if all(finding.id != other.id for other in self._report.findings):
            finding = save_finding(self._session, finding, self._folder)
            self._report.findings.append(finding)
            self._listener(FindingConfirmed(finding))

    def _settle(self, sightings: Sequence[Sighting]) -> None:
        """Deal with the sightings of one cause, smallest first."""
        cause = sightings[0][1].cause
        for sighted, violation in sightings:
            if self._unconfirmed.get(cause, 0) >= _CONFIRMATION_ATTEMPTS:
                return
            if (case := self._unexplained(sighted, cause)) is None:
                continue
            steps = self._session.suite(self._suite).SHRINK_STEPS
            steps = min(steps, _HANG_SHRINK_STEPS) if violation.signature == HANG else steps
            shrunk = shrink(case, lambda candidate: self._shows(candidate, cause) is not None, steps)
            if self._unexplained(shrunk, cause) is None:
                continue
            for candidate in (shrunk, case):
                if confirmed := self._shows(candidate, cause, fresh=True):
                    self.record(candidate, confirmed)
                    break
            else:
                self._unconfirmed[cause] = self._unconfirmed.get(cause, 0) + 1
                self._report.remarks.append(
                    f"not reported, since a fresh process did not repeat it: "
                    f"{violation.message} [{case.describe()}]"
                )

    def _unexplained(self, case: Case, cause: Cause) -> Case | None:
        """A case that shows the cause without all the features of any finding so far, if there is one."""
        for features in self._explained.get(cause, ()):
            if not features:
                return None
            if features <= case.features():
                lacking: dict[frozenset[str], Case] = {}
                for candidate in case.simpler():
                    if lost := features - candidate.features():
                        kept = lacking.get(lost)
                        if kept is None or len(candidate.features()) > len(kept.features()):
                            lacking[lost] = candidate
                other = next((item for item in lacking.values() if self._shows(item, cause)), None)
                return other and self._unexplained(other, cause)
        return case

    def _shows(self, case: Case, cause: Cause, *, fresh: bool = False) -> Violation | None:
        _, violations = self._session.examine(
            self._suite, case, fresh=fresh, wanted=lambda seen: seen.cause == cause
        )
        return next((violation for violation in violations if violation.cause == cause), None)
