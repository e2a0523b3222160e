"""Decides whether a failure is one that is accounted for. Every command, and pytest, asks here."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vllm_harness.files.known import KnownFinding
from vllm_harness.records.finding import Cause, FindingId, Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.runner.recognising import is_named, recognise
from vllm_harness.runner.session import Session
from vllm_harness.strategies.case import Case

_ANSWERS_KEPT = 4096


@dataclass(frozen=True)
class Explanation:
    """It covers a case with its cause that has each of `needs`, and that passes once any is taken away."""

    needs: frozenset[str]
    known: KnownFinding | None = None
    is_coarse: bool = False  # a wrong value looks like any other, so its needs alone do not tell it


@dataclass(frozen=True)
class Replayed:
    """What the pinned case of a known finding does on this target."""

    outcome: Outcome
    own: Violation | None
    violations: Sequence[Violation]


class Matcher:
    """For one suite on one target."""

    def __init__(self, session: Session, suite: str, known: Iterable[KnownFinding] = ()) -> None:
        self._session, self._suite = session, suite
        self.known = [
            entry for entry in known if entry.suite == suite and not session.target.is_at_least(entry.before)
        ]
        self._replayed: set[int] = set()
        self._explanations: dict[Cause, list[Explanation]] = {}
        self._shown = functools.lru_cache(_ANSWERS_KEPT)(self._shows_again)

    def replay(self, entry: KnownFinding) -> Replayed:
        trial, violations = self._session.examine(self._suite, entry.case)
        own = recognise(entry.id, entry.case, violations, self._session.target)
        if own:
            needs = _stated_needs(entry, own)
            needless = {need for need in needs if self._without_need(entry.case, need, own.cause)}
            if needless and not is_named(own, entry.case, entry.id):
                own = None  # a wider defect, which the case meets first
            elif entry.shrunk or entry.needs is not None or own.by_features:
                self.explain(own.cause, Explanation(needs, entry, own.by_features))
            else:
                self.explain(own.cause, Explanation(needs - needless or needs, entry))
        self._replayed.add(id(entry))
        return Replayed(trial.outcome, own, violations)

    def excuse(self, case: Case, violation: Violation) -> KnownFinding | None:
        """Return the known finding that matches, or None."""
        for entry in self.related(case, violation):
            self.replay(entry)
        verdict = self._account_for(case, violation.cause)
        return verdict.known if isinstance(verdict, Explanation) else None

    def waiting(self) -> list[KnownFinding]:
        """The entries that have not been replayed."""
        return [entry for entry in self.known if id(entry) not in self._replayed]

    def related(self, case: Case, violation: Violation) -> Iterator[KnownFinding]:
        """The waiting entries that could be this."""
        seen = violation.identity(case)
        for entry in self.waiting():
            stored = FindingId.parse(entry.id)
            assert stored
            is_near = stored.place == seen.place or stored.cause == seen.cause or violation.by_features
            if stored.kind == seen.kind and is_near:
                yield entry

    def explain(self, cause: Cause, explanation: Explanation) -> None:
        self._explanations.setdefault(cause, []).append(explanation)

    def neighbour(self, cause: Cause) -> KnownFinding | None:
        """A known finding that has this cause, whatever it needs."""
        return next((item.known for item in self._explanations.get(cause, ()) if item.known), None)

    def unexplained(self, case: Case, cause: Cause) -> Case | None:
        """This case or a simpler one, which shows the cause without what any finding so far needs."""
        verdict = self._account_for(case, cause)
        return None if isinstance(verdict, Explanation) else verdict

    def shows(self, case: Case, cause: Cause, *, fresh: bool = False) -> Violation | None:
        _, violations = self._session.examine(
            self._suite, case, fresh=fresh, wanted=lambda seen: seen.cause == cause
        )
        return next((violation for violation in violations if violation.cause == cause), None)

    def _account_for(self, case: Case, cause: Cause) -> Explanation | Case:
        simpler = None
        for explanation in self._explanations.get(cause, ()):
            if has_all(case, explanation.needs) and not self._is_spared_by_base(case, cause, explanation):
                stays = (self._without_need(case, need, cause) for need in sorted(explanation.needs))
                if (lacking := next(filter(None, stays), None)) is None:
                    return explanation
                simpler = simpler or lacking
        return self._account_for(simpler, cause) if simpler else case

    def _is_spared_by_base(self, case: Case, cause: Cause, explanation: Explanation) -> bool:
        """The release under a source tree has the known defect too, and yet passes this case."""
        if not (explanation.is_coarse and explanation.known and self._on_base):
            return False
        shown = self._on_base._shown
        return shown(explanation.known.case.key(), cause) and not shown(case.key(), cause)

    @functools.cached_property
    def _on_base(self) -> Matcher | None:
        return Matcher(lender, self._suite) if (lender := self._session.lender()) else None

    def _without_need(self, case: Case, need: str, cause: Cause) -> Case | None:
        """The case with a need taken away, if the failure stays."""
        lacking = _lacking(case, need)
        return lacking if lacking and self._shown(lacking.key(), cause) else None

    def _shows_again(self, key: str, cause: Cause) -> bool:
        return self.shows(Case.from_json(json.loads(key)), cause) is not None


def needs_of(case: Case, violation: Violation) -> frozenset[str]:
    """A wrong value says nothing of its cause, so the draft and the values of options tell it too."""
    if not violation.by_features:
        return case.needs()
    return Case.needs(case) | (case.needs() if violation.severity == "wrong-output" else frozenset())


def has_all(case: Case, needs: Iterable[str]) -> bool:
    return all(_meeting(case, need) for need in needs)


def _stated_needs(entry: KnownFinding, violation: Violation) -> frozenset[str]:
    if entry.needs is not None:
        return frozenset(entry.needs)
    if entry.shrunk or violation.by_features:
        return needs_of(entry.case, violation)
    return frozenset(re.sub("=.*", "=.*", need, flags=re.DOTALL) for need in entry.case.needs())


def _meeting(case: Case, need: str) -> frozenset[str]:
    return frozenset(trait for trait in case.traits() if re.fullmatch(need, trait, re.DOTALL))


def _lacking(case: Case, need: str) -> Case | None:
    """The case without the need, and otherwise as near to it as can be. None if it cannot do without."""
    if not _meeting(case, need):
        return None
    while met := _meeting(case, need):
        nearer = [item for item in case.simpler() if _meeting(item, need) < met]
        if not nearer:
            return None
        traits = case.traits()
        case = max(nearer, key=lambda item: (len(item.traits() & traits), -len(item.traits())))
    return case
