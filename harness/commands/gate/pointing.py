"""Names the hunk of a change that causes a finding, or a change of behaviour."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from vllm_harness.errors import HarnessError
from vllm_harness.records.change import SET_APART, Change
from vllm_harness.records.events import Listener, PhaseStarted
from vllm_harness.records.finding import Finding
from vllm_harness.runner.comparing.behaviour import observe
from vllm_harness.runner.comparing.differences import differences
from vllm_harness.runner.following.record import key_of
from vllm_harness.runner.following.watching import WatchedSession, probe_of
from vllm_harness.runner.recognising import recognise
from vllm_harness.runner.session import Session
from vllm_harness.source.hunks import Hunk, hunks_of, without
from vllm_harness.strategies.case import Case
from vllm_harness.workers.deadline import OutOfTime

_MOST_TREES = 6  # in one run, since each costs a worker's start
_MOST_NAMED = 3

IsMended = Callable[[Session], bool]


class Pointer:
    """A case can only be broken by hunks that it runs. If it runs several, half are undone at a time."""

    def __init__(self, head: WatchedSession, base: Session, listener: Listener) -> None:
        self._head, self._base, self._listener = head, base, listener
        self._trees_left = _MOST_TREES
        self._found: list[Hunk] = []
        self.blamed: dict[str, Hunk] = {}  # by the id of a finding or a change

    def at_finding(self, finding: Finding) -> Finding:
        def is_mended(session: Session) -> bool:
            trial, violations = session.examine(finding.suite, finding.case)
            # Half of a change may not work by itself, and then it shows nothing.
            return not (
                trial.outcome.verdict in ("unsupported", "crashed")
                or recognise(finding.id, finding.case, violations, session.target)
            )

        can_try = finding.suite not in ("golden", "tests")
        hunks = self._culprits(finding.id, finding.suite, finding.case, is_mended if can_try else None)
        # A wrong value is seen in some later layer, which is not at fault.
        is_downstream = finding.kind == "mismatch" and len(hunks) == 1
        where = f"{hunks[0].file}:{hunks[0].function}" if is_downstream else finding.where
        return dataclasses.replace(finding, where=where, summary=finding.summary + _told(hunks, "\n"))

    def at_change(self, change: Change) -> Change:
        def is_mended(session: Session) -> bool:
            old, new = observe(self._base, change.case), observe(session, change.case)
            targets = self._base.target, session.target
            return new.outcome.verdict == old.outcome.verdict and not differences(old, new, targets)

        if change.kind in SET_APART:
            return change
        can_try = change.suite != "tests" and change.kind in ("output", "result")
        hunks = self._culprits(change.id, change.suite, change.case, is_mended if can_try else None)
        return dataclasses.replace(change, cause=_told(hunks, ""))

    @functools.cached_property
    def _hunks(self) -> list[Hunk]:
        return hunks_of(self._head.edits)

    def _culprits(self, name: str, suite: str, case: Case, is_mended: IsMended | None) -> list[Hunk]:
        keys = (key_of(own, case) for own in (suite, case.SUITE, ""))
        lines = {line for key in keys if (seen := self._head.seen.get(key)) for line in seen.lines}
        # What runs on import, or in a compiled kernel, is not seen case by case.
        hunks = [
            hunk
            for hunk in self._hunks
            if any(
                probe_of(item) in lines or item.place.is_kernel or not item.place.function
                for item in hunk.statements
                if not item.text.startswith(("import ", "from "))
            )
        ]
        with contextlib.suppress(HarnessError, OutOfTime):
            while (
                is_mended
                and len(hunks) > 1
                and self._trees_left
                and len(fewer := self._halved(hunks, is_mended)) < len(hunks)
            ):
                hunks = fewer
        if len(hunks) == 1:
            self._found += hunks
            self.blamed[name] = hunks[0]
        return hunks

    def _halved(self, hunks: list[Hunk], is_mended: IsMended) -> list[Hunk]:
        """A hunk that has caused something else is tried first."""
        suspects = [hunk for hunk in hunks if hunk in self._found][:1] or hunks[: len(hunks) // 2]
        for part in (suspects, [hunk for hunk in hunks if hunk not in suspects]):
            if self._trees_left:
                self._trees_left -= 1
                self._listener(PhaseStarted("the change", "undoing hunks, to find the one at fault"))
                with Session(without(self._head.edits, part), self._head.options, 1) as session:
                    if is_mended(session):
                        return part
        return hunks


def _told(hunks: Sequence[Hunk], lead: str) -> str:
    places = [f"{hunk.file}:{hunk.line}" + f" ({hunk.function})" * bool(hunk.function) for hunk in hunks]
    if len(hunks) == 1:
        return f"{lead}It comes from the change at {places[0]}."
    more = f" and {len(hunks) - _MOST_NAMED} more" if len(hunks) > _MOST_NAMED else ""
    return f"{lead}Its case runs the changes at {', '.join(places[:_MOST_NAMED])}{more}." if hunks else ""
