"""The pytest processes of one run of the gate, each started when it is first needed."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from vllm_harness.records.events import CaseStarted, Listener
from vllm_harness.records.testing import PytestJob, PytestResult
from vllm_harness.source.edits import Edits
from vllm_harness.suites.tests.plan import PytestPlan
from vllm_harness.targets.releases import Say
from vllm_harness.workers.pytest_server import PytestServer

Place = Literal["base", "head", "watched"]  # the last is the head, with the code that runs recorded


class PytestServers:
    """Thread-safe."""

    def __init__(
        self, plan: PytestPlan, edits: Edits, listener: Listener, say: Say, *, downloads: bool
    ) -> None:
        self._plan, self._edits, self._listener, self._say = plan, edits, listener, say
        self.downloads = downloads
        self._folder = tempfile.TemporaryDirectory(prefix="vllm-harness-")
        self._servers: dict[tuple[Place, str], PytestServer] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()
        self._folder.cleanup()

    def run(self, place: Place, job: PytestJob, take: Callable[[PytestResult], None]) -> int:
        """Hand each result to `take`, and return how many of the job's tests there was no time for."""
        return self.start(place, job.gpu).run(
            job, lambda test: self._listener(CaseStarted(lambda: test)), take
        )

    def results(self, place: Place, job: PytestJob) -> list[PytestResult]:
        results: list[PytestResult] = []
        self.run(place, job, results.append)
        return results

    def start(self, place: Place, gpu: str) -> PytestServer:
        edits, plan = self._edits, self._plan
        with self._lock:
            if (place, gpu) not in self._servers:
                hub = None if self.downloads else Path(self._folder.name, "hub")
                if hub and not hub.exists():
                    plan.write_hub(hub)
                target = (edits.base if place == "base" else edits.head).target
                files = plan.base_files() if place == "base" else plan.head_files
                probes = edits.probes(everywhere=True) if place == "watched" else None
                self._servers[place, gpu] = PytestServer(target, files, probes, gpu, hub, self._say)
            return self._servers[place, gpu]
