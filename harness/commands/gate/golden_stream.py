"""The goldens that a change may reach, and the known findings."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from vllm_harness.commands.gate.judging import Judge
from vllm_harness.records.changed import LeftOut
from vllm_harness.records.report import Report
from vllm_harness.runner.following.reach import Nearness
from vllm_harness.runner.following.record import key_of
from vllm_harness.runner.following.watching import WatchedSession
from vllm_harness.runner.goldens import run_goldens
from vllm_harness.runner.loop import Stop, Stream
from vllm_harness.source.tree import joint_digest
from vllm_harness.strategies.plain import to_plain
from vllm_harness.suites.golden.format import Golden

_BATCH = 6


class ReachedGoldens:
    def __init__(self, judge: Judge, watched: WatchedSession, goldens: Sequence[Golden]) -> None:
        self._judge, self._watched = judge, watched
        nearness = {golden.name: watched.reach.nearness(_key(golden)) for golden in goldens}
        near = [golden for golden in goldens if nearness[golden.name] <= Nearness.MAY_REACH]
        self._waiting = sorted(near, key=lambda golden: nearness[golden.name])
        self._apart = len(goldens) - len(near)

    def stream(self) -> Stream:
        return Stream(self._advance, 8)

    def left_out(self) -> Iterator[LeftOut]:
        yield LeftOut("golden", len(self._waiting), may_reach=True)
        yield LeftOut("golden", self._apart, may_reach=False)

    def problems(self) -> list[str]:
        result = self._judge.report.suites.get("golden")
        return (
            []
            if self._apart or self._waiting or (result and result.cases)
            else ["the golden suite tested nothing"]
        )

    def _advance(self, stop: Stop) -> bool:
        judge = self._judge
        while self._waiting and not stop():
            batch = self._waiting[: _BATCH if judge.budget.is_limited else None]
            with judge.budget:
                run_goldens(
                    self._watched, batch, judge.report, judge.listener, base=judge.pair.base, is_part=True
                )
            del self._waiting[: len(batch)]
            self._account_for(batch, judge.report)
        return bool(self._waiting)

    def _account_for(self, batch: Sequence[Golden], report: Report) -> None:
        broken = {finding.where for finding in report.new_findings if finding.suite == "golden"}
        for golden, result in zip(batch, report.goldens[-len(batch) :], strict=True):
            suites = (
                (suite, item.case) for item in golden.check for suite in ("", item.suite or item.case.SUITE)
            )
            self._watched.join(_key(golden), (key_of(suite, case) for suite, case in suites))
            self._watched.remember(
                _key(golden), passed=result.status != "unsupported" and golden.name not in broken
            )


def known_stream(judge: Judge, watched: WatchedSession, suite: str) -> Stream:
    """Replay the known findings that the change reaches, to see which of them it fixes."""

    def advance(_stop: Stop) -> bool:
        if search := judge.searches.get(suite):
            entries = {id(entry): key_of(suite, entry.case) for entry in search.triage.matcher.waiting()}
            near = {
                at: key for at, key in entries.items() if watched.reach.nearness(key) <= Nearness.MAY_REACH
            }
            with search.on_the_clock():
                search.replay_known(lambda entry: id(entry) in near)
            for key in near.values():
                watched.remember(key)
        return False

    return Stream(advance, 1)


def _key(golden: Golden) -> str:
    return f"golden {joint_digest(json.dumps(to_plain(check)) for check in golden.check)}"
