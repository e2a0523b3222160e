"""The live workers of one target."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time

from vllm_harness.errors import HarnessError
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.targets.target import Target
from vllm_harness.workers.deadline import require_time, until
from vllm_harness.workers.machine import WORKER_BYTES, available_memory
from vllm_harness.workers.process import Worker, WorkerLost
from vllm_harness.workers.warm import MOST_KEPT

# Starting a worker takes ten seconds, so a second of a kind is started only once waiting has cost this much.
_PATIENCE_SECONDS = 4.0
_SPARE_WORKERS = 10
ATTEMPTS = 3
KEEPS_DYING = Outcome("unsupported", "run", "its worker was killed each time, perhaps for lack of memory")


class Pool:
    """Thread-safe. It starts workers as cases need them, and retires idle ones when memory is short."""

    def __init__(self, target: Target, jobs: int) -> None:
        self.jobs = jobs
        self._target, self._limit = target, 2 * jobs + _SPARE_WORKERS
        self._changed = threading.Condition()
        self._idle: list[Worker] = []  # least recently used first
        self._busy: set[Worker] = set()
        self._waited: dict[WorkerSpec, float] = collections.defaultdict(float)
        self._last_used = threading.local()
        self._closed = False

    def run(self, spec: WorkerSpec, case: Case, timeout: float, *, fresh: bool = False) -> Outcome:
        """With `fresh`, the case runs in a process that has run no other, and no deadline cuts it short."""
        with until(math.inf) if fresh else contextlib.nullcontext():
            return self._run(spec, case, timeout, fresh)

    def _run(self, spec: WorkerSpec, case: Case, timeout: float, fresh: bool) -> Outcome:
        for _ in range(ATTEMPTS):
            worker, healthy = self._acquire(spec), False
            try:
                outcome = worker.run(case, timeout, fresh=fresh)
                healthy = True
                return outcome
            except WorkerLost:
                continue
            finally:
                self._release(worker, healthy)
        return KEEPS_DYING

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for worker in self._busy:
                worker.kill()
            while self._idle:
                worker = self._idle.pop(0)
                worker.retire() if len(self._idle) < MOST_KEPT else worker.close()
            self._changed.notify_all()

    def _acquire(self, spec: WorkerSpec) -> Worker:
        with self._changed:
            while True:
                if self._closed:
                    raise HarnessError("the run was stopped")
                require_time()
                if idle := [worker for worker in self._idle if worker.spec == spec]:
                    # A thread's own worker may still hold the engine that its last case built.
                    own = getattr(self._last_used, "worker", None)
                    worker = own if own in idle else idle[-1]
                    self._idle.remove(worker)
                    break
                if self._waited[spec] >= _PATIENCE_SECONDS or all(other.spec != spec for other in self._busy):
                    worker = self._start(spec)
                    break
                began = time.monotonic()
                self._changed.wait(_PATIENCE_SECONDS)
                self._waited[spec] += time.monotonic() - began
            self._busy.add(worker)
            self._last_used.worker = worker
            return worker

    def _start(self, spec: WorkerSpec) -> Worker:
        self._waited[spec] = 0.0
        while self._idle and (
            len(self._idle) + len(self._busy) >= self._limit or available_memory() < 2 * WORKER_BYTES
        ):
            self._idle.pop(0).close()
        return Worker(self._target, spec)

    def _release(self, worker: Worker, healthy: bool) -> None:
        with self._changed:
            self._busy.discard(worker)
            if healthy and not self._closed:
                self._idle.append(worker)
            else:
                worker.close()
            self._changed.notify_all()
