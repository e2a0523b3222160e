"""An open-ended search: the suites take turns until the budget is spent."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Iterator, Sequence

from vllm_harness.files.known import NOTHING_KNOWN, KnownList
from vllm_harness.records.events import Listener, ignore
from vllm_harness.records.finding import Finding
from vllm_harness.records.report import Interrupted, Report, SuiteResult
from vllm_harness.runner.campaign.folder import Campaign, Position
from vllm_harness.runner.campaign.shard import WHOLE, Shard
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session
from vllm_harness.runner.track import Track
from vllm_harness.strategies.case import Case

_LONGEST_TURN_SECONDS = 60.0
_CHECKPOINT_SECONDS = 3.0
_CORPUS_SHARE = 0.2  # of the budget, at most
_REPLAY_SHARE, _LEAST_REPLAY_SECONDS = 0.05, 30.0  # for known findings


def matches(pattern: re.Pattern[str], finding: Finding) -> bool:
    return bool(pattern.search(f"{finding.id} {finding.where} {finding.summary}"))


def run_fuzz(
    session: Session,
    suites: str | Sequence[str],
    budget: float,
    seed: int,
    known: KnownList = NOTHING_KNOWN,
    listener: Listener = ignore,
    campaign: Campaign | None = None,
    stop_at: re.Pattern[str] | None = None,
    shard: Shard = WHOLE,
    trusted: Callable[[Case], bool] = lambda case: not case.loads_code(),
) -> Report:
    """Each suite gets one turn at least. After that no case starts past `budget` seconds, though what has
    been seen by then is still shrunk and reported. `trusted` picks the cases of a stored corpus that may run.
    """
    names = [suites] if isinstance(suites, str) else suites
    run = _Run(session, names, seed, shard, known, listener, campaign, stop_at)
    try:
        run.search(budget, trusted)
    except KeyboardInterrupt:
        run.report.remarks.append("the search was interrupted")
        raise Interrupted(run.end(complete=False)) from None
    except Exception:
        with contextlib.suppress(Exception):  # the first error is the one to tell, such as a full disk
            run.end(complete=False)
        raise
    return run.end(complete=True)


class _Run:
    def __init__(
        self,
        session: Session,
        suites: Sequence[str],
        seed: int,
        shard: Shard,
        known: KnownList,
        listener: Listener,
        campaign: Campaign | None,
        stop_at: re.Pattern[str] | None,
    ) -> None:
        extra = {"shards": [str(shard)]} if shard.count > 1 else {}
        self.report = Report("fuzz", session.target.to_json(), seed=seed, extra=extra)
        self._campaign, self._stop_at = campaign, stop_at
        folder = campaign.findings_folder if campaign else None
        searches = [Search(session, name, self.report, listener, known, folder) for name in suites]
        self._tracks = [Track(item, seed, shard, listener, campaign, self._checkpoint) for item in searches]
        self._spent = dict.fromkeys(self._tracks, 0.0)
        self._resting: dict[str, tuple[Position, SuiteResult]] = {}  # the campaign's other suites
        self._next_checkpoint = 0.0
        if campaign and (state := campaign.state()):
            self._carry_on_from(*state)

    def search(self, budget: float, trusted: Callable[[Case], bool]) -> None:
        deadline = time.monotonic() + budget
        share = budget / len(self._tracks)
        turn = min(_LONGEST_TURN_SECONDS, share / 2)
        self._checkpoint()
        for track in self._tracks:
            with self._timing(track):
                track.search.replay_known(seconds=max(_LEAST_REPLAY_SECONDS, _REPLAY_SHARE * share))
                track.retry_failures(self._sighted)
        for track in self._tracks:
            if not self._sighted():
                with self._timing(track):
                    track.relearn(_CORPUS_SHARE * share, trusted, self._sighted)
                    self._take_turn(track, turn)
        while (left := deadline - time.monotonic()) > 0 and not self._sighted():
            if not (tracks := [track for track in self._tracks if not track.exhausted]):
                break
            track = min(tracks, key=self._spent.__getitem__)
            with self._timing(track):
                self._take_turn(track, min(turn, left))

    def end(self, *, complete: bool) -> Report:
        with contextlib.ExitStack() as locks:
            for track in self._tracks:
                locks.enter_context(track.search.lock)  # after Ctrl-C, threads may still be counting
                if complete and (track.search.result.cases or not self._sighted()):
                    track.finish()
                elif not complete:
                    self.report.problems += track.search.hollowness()
            if self._campaign:
                present = {finding.id for finding in self.report.findings}
                self.report.findings += [
                    finding
                    for finding in self._campaign.findings()
                    if finding.id not in present and finding.suite in self.report.suites
                ]
                self._write(self._campaign, self.report)
                self._next_checkpoint = float("inf")
        return self.report

    def _take_turn(self, track: Track, seconds: float) -> None:
        track.draw()  # off the clock, since a suite may have to start a worker to learn what it can try
        end, result = time.monotonic() + seconds, track.search.result
        cases_before = result.cases

        def time_is_up() -> bool:
            return time.monotonic() >= end and result.cases > cases_before

        while not track.exhausted:
            track.advance(time_is_up, self._sighted)
            if time_is_up() or self._sighted():
                return
            track.draw()

    @contextlib.contextmanager
    def _timing(self, track: Track) -> Iterator[None]:
        began = time.monotonic()
        with track.search.on_the_clock():
            yield
        self._spent[track] += time.monotonic() - began

    def _sighted(self) -> bool:
        pattern = self._stop_at
        return pattern is not None and any(matches(pattern, item) for item in self.report.new_findings)

    def _carry_on_from(self, earlier: Report, positions: dict[str, Position]) -> None:
        if earlier.target != self.report.target:
            self.report.remarks.append(
                f"the counts start again, since the earlier ones are of {earlier.target['description']}"
            )
            return
        self._resting = {
            name: (positions[name], item) for name, item in earlier.suites.items() if name in positions
        }
        for track in self._tracks:
            if track.name in self._resting and not track.carry_on_from(*self._resting.pop(track.name)):
                self.report.remarks.append(
                    f"the counts of {track.name} start again, since the options differ"
                )

    def _checkpoint(self) -> None:
        if self._campaign and time.monotonic() >= self._next_checkpoint:
            remarks = [*self.report.remarks, "the search is still running, or was killed"]
            problems = [problem for track in self._tracks for problem in track.search.hollowness()]
            self._write(self._campaign, dataclasses.replace(self.report, remarks=remarks, problems=problems))
            self._next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS

    def _write(self, campaign: Campaign, report: Report) -> None:
        suites = {name: result for name, (_, result) in self._resting.items()} | report.suites
        positions = {name: position for name, (position, _) in self._resting.items()}
        for track in self._tracks:
            positions[track.name] = track.position
            if track.corpus.changed:
                campaign.write_corpus(track.name, track.corpus.entries())
                track.corpus.changed = False
        campaign.write_state(dataclasses.replace(report, suites=suites), positions)
