"""Holds what could not be tested against the account of what is expected to be unsupported."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterable, Iterator

import tomli_w

from vllm_harness.files.known import ExpectedGap
from vllm_harness.reports.text import clipped, plural
from vllm_harness.runner.matching import has_all
from vllm_harness.runner.session import Session
from vllm_harness.strategies.case import Case


class Gaps:
    """For one suite on one target. `more` is what the user expects, beside the suite's own account."""

    def __init__(
        self, session: Session, suite: str, more: Iterable[ExpectedGap] = (), base: Session | None = None
    ) -> None:
        self._session, self._suite, self._base = session, suite, base
        self._users = [gap for gap in more if gap.suite in ("", suite) and self._applies(gap)]
        self._lost: dict[tuple[str, str], dict[str, Case | None]] = collections.defaultdict(dict)

    def objection(self, case: Case | None, cause: str) -> str | None:
        """Why it is a loss that this is unsupported, if it is one."""
        if _any_expects(self._users, case, cause):
            return None
        if not _any_expects(self._account, case, cause):
            return "nothing expects that"
        base = self._base or self._session.lender()
        if case and base and base.examine(case.SUITE, case)[0].outcome.verdict != "unsupported":
            return f"{base.target.describe()} has no such gap"
        return None

    def note(self, case: Case | None, cause: str) -> None:
        if objection := self.objection(case, cause):
            self._lost[cause, objection][case.key() if case else ""] = case

    def problems(self, causes: Iterable[str] = ()) -> Iterator[str]:
        """`causes` are all that were counted, also by the earlier runs of a campaign."""
        for cause in set(causes) - {cause for cause, _ in list(self._lost)}:
            self.note(None, cause)
        for (cause, objection), lost in sorted(self._lost.items()):
            cases = [case for case in list(lost.values()) if case]
            yield self._problem(cases, cause, objection)

    @functools.cached_property
    def _account(self) -> list[ExpectedGap]:
        return [gap for gap in self._session.suite(self._suite).expected_gaps() if self._applies(gap)]

    def _applies(self, gap: ExpectedGap) -> bool:
        return not self._session.target.is_at_least(gap.before)

    def _problem(self, cases: list[Case], cause: str, objection: str) -> str:
        what = plural(len(cases), f"{self._suite} case") if cases else f"a part of the {self._suite} suite"
        smallest = min(cases, key=lambda case: (len(case.key()), case.key()), default=None)
        example = f" [{clipped(smallest.describe(), 300)}]" if smallest else ""
        pattern = re.sub(r"\\([ -])", r"\1", re.escape(cause.partition("\n")[0][:100]))
        entry = tomli_w.dumps({"suite": self._suite, "cause": pattern, "reason": "why it is acceptable"})
        return (
            f"{what} could not be tested, and {objection}: "
            f"{cause}{example}\nUndo what caused it, or bring the harness up to date with it. "
            f"To go on without, add this to a list that --known names:\n[[unsupported]]\n{entry.strip()}"
        )


def _any_expects(gaps: Iterable[ExpectedGap], case: Case | None, cause: str) -> bool:
    return any(re.match(gap.cause, cause) and (case is None or has_all(case, gap.needs)) for gap in gaps)
