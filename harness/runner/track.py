"""One suite's part of a search: its rounds, and what a campaign keeps of them."""

from __future__ import annotations

import collections
import json
import time
from collections.abc import Callable, Sequence

from vllm_harness.records.events import Listener, PhaseStarted
from vllm_harness.records.finding import Cause, Violation
from vllm_harness.records.report import SuiteResult
from vllm_harness.records.trial import Trial
from vllm_harness.reports.text import plural
from vllm_harness.runner.campaign.corpus import Corpus
from vllm_harness.runner.campaign.folder import Campaign, Position
from vllm_harness.runner.campaign.shard import Shard, case_digest
from vllm_harness.runner.rounds import Rounds
from vllm_harness.runner.search import Search
from vllm_harness.runner.triage import Sighting
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import to_plain

Stop = Callable[[], bool]

_SIGHTINGS_KEPT = 3  # of one cause, until it is confirmed


class Track:
    def __init__(
        self,
        search: Search,
        seed: int,
        shard: Shard,
        listener: Listener,
        campaign: Campaign | None,
        checkpoint: Callable[[], None],
    ) -> None:
        """`checkpoint` is called after each case, while no other is being counted."""
        self.search, self.name = search, search.suite.NAME
        self._seed, self._shard, self._listener = seed, shard, listener
        self._campaign, self._checkpoint = campaign, checkpoint
        self.position = Position(json.dumps(to_plain(search.session.options) | {"shard": str(shard)}))
        self.corpus = Corpus(campaign.corpus(self.name) if campaign else ())
        self.exhausted = False
        self._rounds = Rounds(search.suite)
        self._left: dict[str, Case] = {}  # of the current round, by digest
        self._carries_on = False
        self._kept: list[Case] = []
        self._kept_by_cause: collections.Counter[Cause] = collections.Counter()

    def carry_on_from(self, position: Position, result: SuiteResult) -> bool:
        """False if the position was reached with other options, and so says nothing about these cases."""
        if position.scope != self.position.scope:
            return False
        self.position, self._carries_on = position, True
        self.search.carry_on_from(result)
        return True

    def retry_failures(self, stop: Stop) -> None:
        """The campaign's findings, then the cases that it saw fail and had no time to shrink."""
        if not self._campaign:
            return
        search, campaign = self.search, self._campaign
        replayed = {item.id for item in search.report.findings}  # as known findings, a moment ago
        saved = campaign.fixed_findings() + [item for item in campaign.findings() if item.id not in replayed]
        saved = [item for item in saved if item.suite == self.name]
        if saved:
            self._listener(PhaseStarted(self.name, f"retrying {len(saved)} saved findings"))
        for finding, (outcome, violation) in zip(saved, search.triage.retry(saved), strict=True):
            if violation:
                campaign.mark_reproduced(finding, search.triage.record(finding.case, violation).id)
            elif outcome.verdict == "unsupported":
                search.report.remarks.append(f"{finding.id} could not be retried: {outcome.message}")
            else:
                campaign.mark_fixed(finding)
                if finding.id not in search.report.fixed:
                    search.report.remarks.append(f"{finding.id} no longer reproduces; its file is in fixed/")
        if waiting := campaign.sightings(self.name):
            self._listener(
                PhaseStarted(self.name, "retrying failures that were not yet shrunk", len(waiting))
            )
            self._kept += waiting
            self._settle(search.run(waiting), stop)

    def relearn(self, seconds: float, trusted: Callable[[Case], bool], stop: Stop) -> None:
        """Show the suite its corpus, from which it steers."""
        if cases := [entry.case for entry in self.corpus.entries() if trusted(entry.case)]:
            self._listener(PhaseStarted(self.name, "running the corpus", len(cases)))
            end = time.monotonic() + seconds
            self._settle(self.search.run(cases, lambda: time.monotonic() >= end, self._witness), stop)

    def draw(self) -> None:
        """Have cases ready, unless the suite has no more."""
        position = self.position
        while not (self._left or self.exhausted):
            if position.seed is None:
                position.seed = self._shard.round_seed(self._seed, position.round)
            if (fixed := self._rounds.fixed(position.round)) is not None:
                cases: Sequence[Case] = [case for case in fixed if self._shard.holds(case)]
            else:
                cases = self._rounds.drawn(position.round, position.seed)
                self.exhausted = not cases and self._rounds.covers_check(position.round)
            done = set(position.done)
            self._left = {digest: case for case in cases if (digest := case_digest(case)) not in done}
            if not (self._left or self.exhausted):
                self._next_round()

    def advance(self, time_is_up: Stop, stop: Stop) -> None:
        """Run the rest of the round, or as much as there is time for, and shrink what fails."""
        part = f", shard {self._shard}" if self._shard.count > 1 else ""
        self._listener(PhaseStarted(self.name, f"searching with seed {self._seed}{part}"))
        sightings = self.search.run(list(self._left.values()), time_is_up, self._witness)
        if not self._left:
            self._next_round()
        self._settle(sightings, stop)

    def finish(self) -> None:
        covered = self._rounds.covers_check(self.position.round) and self.search.suite.searches_all_of_check()
        if not covered:
            remark = f"the {self.name} search ended before it had run every case of `check`"
            self.search.report.remarks.append(remark)
        if waiting := len(self.search.triage.matcher.waiting()):
            remark = f"the {self.name} search had no time to replay {plural(waiting, 'known finding')}"
            self.search.report.remarks.append(remark)
        # A shard, or a run that carries on, has seen only some of those cases itself.
        self.search.finish(whole=covered and self._shard.count == 1 and not self._carries_on)

    def _next_round(self) -> None:
        self.position.round += 1
        self.position.seed, self.position.done = None, []

    def _witness(self, trial: Trial[Case], violations: Sequence[Violation], seconds: float) -> None:
        if self._campaign:
            # First, so that no case is on record as done before its failure is.
            self._keep_failure(self._campaign, trial.case, violations)
            self.corpus.add(trial.case, trial.outcome, seconds)
        if self._left.pop(digest := case_digest(trial.case), None):
            self.position.done.append(digest)
        self._checkpoint()

    def _keep_failure(self, campaign: Campaign, case: Case, violations: Sequence[Violation]) -> None:
        if any(item.by_features or self._kept_by_cause[item.cause] < _SIGHTINGS_KEPT for item in violations):
            campaign.add_sighting(self.name, case)
            self._kept.append(case)
            self._kept_by_cause.update(item.cause for item in violations)

    def _settle(self, sightings: Sequence[Sighting], stop: Stop) -> None:
        if sightings:
            self._listener(PhaseStarted(self.name, "shrinking and confirming"))
            self.search.triage.process(self.search.triage.still_open(sightings), stop)
        if self._campaign and not stop():
            while self._kept:
                self._campaign.drop_sighting(self.name, self._kept.pop())
            self._kept_by_cause.clear()
