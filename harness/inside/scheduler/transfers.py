"""The worker's half of the connector: loads and sends, which nothing orders against the steps."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

from vllm.v1.outputs import KVConnectorOutput

from vllm_harness.inside.scheduler.breach import Broken
from vllm_harness.inside.scheduler.connector import Job, Jobs
from vllm_harness.inside.scheduler.shadow import AttentionGroup, Group

_FAILS_WHOLE_REQUESTS = "failed_recving" in {field.name for field in dataclasses.fields(KVConnectorOutput)}


class Transfers:
    """A load spoils its blocks when it starts and fills them when it ends. A send reads when it ends."""

    def __init__(self, groups: list[Group], counts: collections.Counter[str]) -> None:
        self._groups, self._counts = groups, counts
        self._pending: list[tuple[Job, bool]] = []  # with whether it is a load
        self._ending: list[tuple[Job, bool]] = []
        self.lag = True
        self.failed: set[str] = set()

    def end_one(self, skip: int) -> None:
        if self._pending:
            self._ending.append(self._pending.pop(skip % len(self._pending)))

    def start(self, jobs: Jobs, busy: set[int]) -> None:
        """`busy` are the blocks that the GPU may yet write to."""
        self._pending += [(job, False) for job in jobs.sends]
        for job in jobs.loads:
            self._counts["loads"] += 1
            if job.add.load == "sync":
                self._load(job, job.end)
                continue
            if raced := busy.intersection(self._load(job, job.start)):
                detail = f"request {job.sequence.name} loads into block {min(raced)}"
                raise Broken("writes", "a load races with a step that is still running", detail)
            self._pending.append((job, True))

    def finish(self) -> Any:
        if not self.lag:
            self._ending, self._pending = self._ending + self._pending, []
        output = KVConnectorOutput(finished_sending=set(), finished_recving=set())
        for job, is_load in self._ending:
            if is_load:
                self._finish_load(job, output)
            else:
                self._finish_send(job, output)
        self._ending = []
        return output

    def _load(self, job: Job, valid: int) -> list[int]:
        return [
            block for group in self._groups for block in group.load(job.sequence, job.start, job.end, valid)
        ]

    def _finish_load(self, job: Job, output: Any) -> None:
        name, size, valid = job.sequence.name, self._groups[0].block_size, job.end
        if job.add.fails_at and len(self._groups) == 1 and isinstance(self._groups[0], AttentionGroup):
            valid = min(valid, job.start + (job.add.fails_at - 1) * size)
            lost = job.sequence.tables[0][valid // size : -(-job.end // size)] if valid < job.end else []
            output.invalid_block_ids.update(filter(None, lost))
        elif job.add.fails_at and _FAILS_WHOLE_REQUESTS:
            valid = job.start
            output.failed_recving.add(name)
        if valid < job.end:
            self._counts["failed loads"] += 1
            self.failed.add(name)
        self._load(job, valid)
        output.finished_recving.add(name)

    def _finish_send(self, job: Job, output: Any) -> None:
        """Other layers may rightly have let go of the prompt by now."""
        self._counts["sends"] += 1
        for group in self._groups:
            if isinstance(group, AttentionGroup) and group.sees_all:
                group.verify(job.sequence, job.end, "writes")
        output.finished_sending.add(job.sequence.name)
