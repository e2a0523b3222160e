"""From violations to findings: one for each cause, shrunk, confirmed and saved."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_harness.files.known import KnownFinding
from vllm_harness.records.events import FindingConfirmed, Listener
from vllm_harness.records.finding import Cause, Finding, Violation
from vllm_harness.records.outcome import HANG, Outcome
from vllm_harness.records.report import Report
from vllm_harness.records.trial import Trial
from vllm_harness.runner.matching import Explanation, Matcher, needs_of
from vllm_harness.runner.recognising import recognise
from vllm_harness.runner.saving import save_finding
from vllm_harness.runner.session import Session
from vllm_harness.runner.shrinking import shrink
from vllm_harness.strategies.case import Case

Sighting = tuple[Case, Violation]

_CONFIRMATION_ATTEMPTS = 3
_HANG_SHRINK_STEPS = 4  # each may cost a whole time limit


def also_on(base: Session, finding: Finding) -> str:
    """Return the reason why a finding that the base has too is known."""
    return f"also on the base, {base.target.describe()}: {finding.summary}"


class Triage:
    """Adds one suite's findings to a report."""

    def __init__(
        self,
        session: Session,
        suite: str,
        report: Report,
        listener: Listener,
        known: Sequence[KnownFinding] = (),
        folder: Path | None = None,
        base: Session | None = None,
    ) -> None:
        """What `base` has too is known."""
        self._session, self._suite, self._report = session, suite, report
        self._listener, self._folder, self._base = listener, folder, base
        self.matcher = Matcher(session, suite, known)
        self._unconfirmed: dict[Cause, int] = {}
        self._shared: dict[Cause, set[str]] = {}  # keys of the cases that the base fails alike
        self.is_overdue: Callable[[], bool] = lambda: False  # from then on, cases are not shrunk

    def examine(self, case: Case) -> tuple[Trial[Case], list[Violation]]:
        """Only the violations that no finding so far accounts for."""

        def is_open(violation: Violation) -> bool:
            return self.matcher.unexplained(case, violation.cause) is not None

        trial, violations = self._session.examine(self._suite, case, wanted=is_open)
        return trial, list(filter(is_open, violations))

    def replay_known(
        self,
        wanted: Callable[[KnownFinding], bool] = lambda entry: True,
        stop: Callable[[], bool] = lambda: False,
    ) -> list[Sighting]:
        """Learn what each pinned case gives on this target. Whatever else those cases show is returned."""
        entries = list(filter(wanted, self.matcher.known))
        cases = [entry.case for entry in entries]
        sightings: list[Sighting] = []
        for at, replayed in self._session.map(
            lambda at: self.matcher.replay(entries[at]), cases, stop
        ).items():
            entry = entries[at]
            sightings += [(entry.case, violation) for violation in replayed.violations]
            if replayed.own:
                self._add(self._finding(entry.case, replayed.own, entry))
            elif replayed.outcome.verdict == "unsupported":
                cause = replayed.outcome.message
                self._report.remarks.append(f"known finding {entry.id} was not replayed: {cause}")
            else:
                self._report.fixed.append(entry.id)
        return sightings

    def still_open(self, sightings: Sequence[Sighting]) -> list[Sighting]:
        """Replay related known findings, and drop the failures that they explain."""
        related = [entry for sighting in sightings for entry in self.matcher.related(*sighting)]
        more = self.replay_known(lambda entry: entry in related)
        return [item for item in (*sightings, *more) if self.matcher.unexplained(item[0], item[1].cause)]

    def retry(self, findings: Sequence[Finding]) -> list[tuple[Outcome, Violation | None]]:
        """The outcome of each one's case, and its defect if that is still there, though moved or reworded."""

        def retry_one(index: int) -> tuple[Outcome, Violation | None]:
            finding = findings[index]
            trial, violations = self._session.examine(self._suite, finding.case)
            return trial.outcome, recognise(finding.id, finding.case, violations, self._session.target)

        return list(self._session.map(retry_one, [finding.case for finding in findings]).values())

    def process(self, sightings: Sequence[Sighting], stop: Callable[[], bool] = lambda: False) -> None:
        """The result depends on the sightings and their order alone, not on which thread is quicker."""
        by_cause: dict[Cause, list[Sighting]] = {}
        for case, violation in sorted(sightings, key=lambda sighting: len(sighting[0].key())):
            by_cause.setdefault(violation.cause, []).append((case, violation))
        groups = list(by_cause.values())
        self._session.map(lambda index: self._settle(groups[index]), [group[0][0] for group in groups], stop)

    def record(self, case: Case, violation: Violation) -> Finding:
        known = self.matcher.excuse(case, violation)
        finding = self._finding(case, violation, known)
        if not known and (inherited := self._inherited(finding)):
            finding = dataclasses.replace(finding, known=True, reason=inherited.reason)
            self.matcher.explain(violation.cause, Explanation(needs_of(case, violation), inherited))
        elif not known:
            # The run fails already, so other ways to a cause that is told by its statement add nothing.
            needs = needs_of(case, violation) if violation.by_features else frozenset()
            self.matcher.explain(violation.cause, Explanation(needs))
        return self._add(finding)

    def is_shared_with_base(self, case: Case, violation: Violation) -> bool:
        """Return whether `process` saw the base fail this very case in the same way."""
        return case.key() in self._shared.get(violation.cause, ())

    def _finding(self, case: Case, violation: Violation, known: KnownFinding | None) -> Finding:
        neighbour = None if known or violation.by_features else self.matcher.neighbour(violation.cause)
        aside = (
            f" Same error as known finding {neighbour.id}, but with a different trigger." if neighbour else ""
        )
        identity = violation.identity(case, own_way=bool(neighbour))
        if known and known.id == str(own_way := violation.identity(known.case, own_way=True)):
            identity = own_way
        return Finding(
            id=str(identity),
            kind=violation.kind,
            suite=self._suite,
            summary=f"{violation.message}{aside} [{case.describe()}]",
            where=violation.where,
            known=known is not None,
            case=case,
            reason=known.reason if known else "",
            severity=(known and known.severity) or violation.severity,
            reachable=not known or known.reachable,
            root_cause=(known.same_as or known.id) if known else "",
            made_up=known.made_up if known else False,
            outage=known.outage if known else "",
        )

    def _inherited(self, finding: Finding) -> KnownFinding | None:
        if self._base is None:
            return None
        trial, violations = self._base.examine(self._suite, finding.case, fresh=True)
        if trial.outcome.verdict == "unsupported":
            self._report.remarks.append(
                f"{finding.id} counts as new, since the base cannot run it: {trial.outcome.message}"
            )
        if not recognise(finding.id, finding.case, violations, self._base.target):
            return None
        return KnownFinding(finding.id, self._suite, also_on(self._base, finding), finding.case)

    def _excuse_unshrunk(self, case: Case, violation: Violation) -> bool:
        """Record a failure as known if the base has the very same, which spares shrinking and confirming it.

        A wrong value may hide another, so that is always shrunk.
        """
        if self._base is None or violation.by_features:
            return False
        theirs = self._base.examine(self._suite, case, wanted=lambda seen: seen.cause == violation.cause)[1]
        if violation.identity(case) not in (item.identity(case) for item in theirs):
            return False
        if violation.cause not in self._shared:
            finding = self._finding(case, violation, None)
            self._add(dataclasses.replace(finding, known=True, reason=also_on(self._base, finding)))
        self._shared.setdefault(violation.cause, set()).add(case.key())
        return True

    def _add(self, finding: Finding) -> Finding:
        if all(finding.id != other.id for other in self._report.findings):
            finding = save_finding(self._session, finding, self._folder)
            self._report.findings.append(finding)
            if finding.id in self._report.fixed:  # its pinned case passes here, but another fails
                self._report.fixed.remove(finding.id)
            self._listener(FindingConfirmed(finding))
        return finding

    def _settle(self, sightings: Sequence[Sighting]) -> None:
        """Deal with the sightings of one cause, smallest first."""
        cause, matcher = sightings[0][1].cause, self.matcher
        for sighted, violation in sightings:
            if self._unconfirmed.get(cause, 0) >= _CONFIRMATION_ATTEMPTS:
                return
            if (case := matcher.unexplained(sighted, cause)) is None or self._excuse_unshrunk(
                sighted, violation
            ):
                continue
            steps = self._session.suite(self._suite).SHRINK_STEPS
            steps = min(steps, _HANG_SHRINK_STEPS) if violation.signature == HANG else steps
            shrunk = shrink(
                case, lambda candidate: self._is_still_new(candidate, cause), steps, self.is_overdue
            )
            for candidate in (shrunk, case):
                if confirmed := matcher.shows(candidate, cause, fresh=True):
                    self.record(candidate, confirmed)
                    break
            else:
                self._unconfirmed[cause] = self._unconfirmed.get(cause, 0) + 1
                self._report.remarks.append(
                    f"not reported, since a fresh process did not repeat it: "
                    f"{violation.message} [{case.describe()}]"
                )

    def _is_still_new(self, case: Case, cause: Cause) -> bool:
        """Shrinking must not slip from a new defect into a known one."""
        return bool(self.matcher.shows(case, cause) and self.matcher.unexplained(case, cause))
