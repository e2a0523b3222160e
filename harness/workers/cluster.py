"""Workers on a Ray cluster. Each actor keeps a pool on its own node, and runs one case at a time."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.targets.target import Target
from vllm_harness.workers.machine import WORKER_BYTES
from vllm_harness.workers.pool import ATTEMPTS, KEEPS_DYING, Pool

_WAIT_FOR_A_NODE_SECONDS = 1200  # long enough for a node to install a release
_WAIT_FOR_CALLS_SECONDS = 30


class _Member:
    """The actor. Its workers end when it does, as they would with a controller."""

    def start(self, name: str, base: str | None, version: str, folder: Path) -> None:
        with contextlib.suppress(OSError):
            os.chdir(folder)  # where plugins are looked for
        target = resolve_target(name, base)
        if target.version != version:
            raise HarnessError(f"{name} is vLLM {target.version} there, and {version} here")
        self._pool = Pool(target, jobs=1)

    def run(self, spec: WorkerSpec, case: Case, timeout: float, fresh: bool) -> Outcome:
        return self._pool.run(spec, case, timeout, fresh=fresh)


class ClusterPool:
    """Stands in for a Pool. A lost actor's case goes to another, and Ray is asked for a replacement."""

    def __init__(self, address: str, target: Target, jobs: int | None, *, gpu: bool = False) -> None:
        self._ray, self._target = _connect(address), target
        room = self._ray.cluster_resources()
        fits = min(room.get("GPU" if gpu else "CPU", 0), max(1, room.get("memory", 0) // WORKER_BYTES))
        if not fits:
            self._ray.shutdown()
            raise HarnessError(f"the Ray cluster at {address} has no {'GPU' if gpu else 'CPU'} to offer")
        self.jobs: int = jobs or int(fits)
        self._actors = self._ray.remote(num_cpus=1, num_gpus=int(gpu), scheduling_strategy="SPREAD")(_Member)
        self._changed = threading.Condition()
        self._idle: list[Any] = []
        self._members = 0
        self._made: list[Any] = []  # every actor, whether it has started or not
        self._callers = 0  # threads that are inside a call to Ray
        self._last_used = threading.local()
        self._failure = ""
        for _ in range(self.jobs):
            self._recruit()

    def run(self, spec: WorkerSpec, case: Case, timeout: float, *, fresh: bool = False) -> Outcome:
        for _ in range(ATTEMPTS):
            actor, lost = self._acquire(), False
            try:
                with self._calling():
                    outcome: Outcome = self._ray.get(actor.run.remote(spec, case, timeout, fresh))
                return outcome
            except self._ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except self._ray.exceptions.RayError:
                lost = True
            finally:
                self._release(actor, lost)
        return KEEPS_DYING

    def close(self) -> None:
        """End the actors, and leave the cluster once no thread is calling Ray.

        Ray ends the whole process if it is called after its shutdown, and the report would be lost.
        """
        with self._changed:
            self._fail("the run was stopped")
            while self._made:
                self._ray.kill(self._made.pop())
            is_quiet = self._changed.wait_for(lambda: not self._callers, _WAIT_FOR_CALLS_SECONDS)
        if is_quiet:
            self._ray.shutdown()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        with self._changed:
            if self._failure:
                raise HarnessError(self._failure)
            self._callers += 1
        try:
            yield
        finally:
            with self._changed:
                self._callers -= 1
                self._changed.notify_all()

    def _recruit(self) -> None:
        threading.Thread(target=self._start_member, daemon=True).start()

    def _start_member(self) -> None:
        """Waits for as long as the cluster has no room, while the other members do the work."""
        target, cause = self._target, ""
        base = target.base.name if target.base else None
        for _ in range(ATTEMPTS):
            try:
                with self._changed:
                    if self._failure:
                        return
                    self._made.append(actor := self._actors.remote())
                with self._calling():
                    self._ray.get(actor.start.remote(target.name, base, target.version, Path.cwd()))
            except Exception as error:
                cause = str(getattr(error, "cause", None) or error).strip().rpartition("\n")[2]
                continue
            with self._changed:
                self._members += 1
                self._idle.append(actor)
                self._changed.notify_all()
            return
        self._fail(
            f"a node of the Ray cluster cannot start (each needs vllm-harness and the target): {cause}"
        )

    def _fail(self, cause: str) -> None:
        with self._changed:
            self._failure = self._failure or cause
            self._changed.notify_all()

    def _acquire(self) -> Any:
        began = time.monotonic()
        with self._changed:
            while not self._failure:
                if self._idle:
                    # A thread stays with one kind of case, for which its last actor has a worker running.
                    own = getattr(self._last_used, "actor", None)
                    index = next((at for at, actor in enumerate(self._idle) if actor is own), 0)
                    self._last_used.actor = self._idle.pop(index)
                    return self._last_used.actor
                if self._members:
                    began = time.monotonic()
                elif time.monotonic() - began > _WAIT_FOR_A_NODE_SECONDS:
                    raise HarnessError(f"the Ray cluster has had no room for {_WAIT_FOR_A_NODE_SECONDS} s")
                self._changed.wait(5)
        raise HarnessError(self._failure)

    def _release(self, actor: Any, lost: bool) -> None:
        with self._changed:
            if lost:
                self._members -= 1
                self._recruit()
            else:
                self._idle.append(actor)
                self._changed.notify_all()


def _connect(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Otherwise a call made after `close` would start a new cluster on this machine.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    try:
        import ray
    except ImportError:
        raise HarnessError("--ray needs Ray; install vllm-harness with the extra `ray`") from None
    try:
        if place := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d+)", address):  # Ray would retry for minutes
            socket.create_connection((place[1], int(place[2])), timeout=20).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ImportError, OSError, OverflowError, RuntimeError, ValueError) as error:
        raise HarnessError(f"cannot join the Ray cluster at {address}: {error}") from None
    return ray
