"""One worker process, as the controller sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import cache_folder
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.probes import FACT as PROBES
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import from_plain
from vllm_harness.targets.target import Target
from vllm_harness.workers import warm
from vllm_harness.workers.deadline import wait_for
from vllm_harness.workers.environment import own_packages, where_to_import, worker_environment

_START_SECONDS = 900
_MINIMUM_FREE_BYTES = 16 << 20


class BrokenTarget(HarnessError):
    """A worker cannot start on this target."""


class WorkerLost(Exception):
    """The worker, or the child that had the case, was killed from outside."""


class Worker:
    def __init__(self, target: Target, spec: WorkerSpec) -> None:
        self.target, self.spec = target, spec
        self._carried = ""
        self._process: subprocess.Popen[bytes] | None = None  # None for one that an earlier command started
        self._key = warm.key_of(target, spec, self._launch()) if warm.idle_seconds() else ""
        kept = warm.take(self._key) if self._key else None
        self._started = kept is not None
        self._handle = kept or self._start()
        self._requests = os.fdopen(self._handle.requests, "wb")
        self._replies = os.fdopen(self._handle.replies, "rb")

    def _launch(self) -> dict[str, Any]:
        python_path = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        probes = self.spec.probes
        return {
            **where_to_import(self.target),
            "names": str(cache_folder("names")),
            "plugin_path": [str(Path(entry).absolute()) for entry in (".", *python_path)],
            "handler": self.spec.handler,
            "setup": dict(self.spec.setup),
            "probes": probes and vars(probes) | {"cache": str(cache_folder("probed"))},
        }

    def _start(self) -> warm.Handle:
        scratch, began = Path(tempfile.mkdtemp(prefix="vllm-harness-")), time.time_ns()
        request_out, request_in = os.pipe()
        reply_out, reply_in = os.pipe()
        lifeline_out, lifeline_in = os.pipe()
        theirs = {"requests": request_out, "replies": reply_in, "lifeline": lifeline_out}
        try:
            self._process = self._spawn(theirs, scratch)
        except BaseException:
            for descriptor in (request_in, reply_out, lifeline_in):
                os.close(descriptor)
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        finally:
            for descriptor in theirs.values():
                os.close(descriptor)
        return warm.Handle(request_in, reply_out, lifeline_in, self._process.pid, str(scratch), began)

    def _spawn(self, channels: dict[str, int], scratch: Path) -> subprocess.Popen[bytes]:
        # With no room, imports fail in ways that would be blamed on the target.
        if shutil.disk_usage(scratch).free < _MINIMUM_FREE_BYTES:
            raise HarnessError(f"the disk that holds {scratch.parent} is full; free some, or set TMPDIR")
        # In a file, since a large change has more lines than an argument has room for.
        (scratch / "launch").write_text(json.dumps(channels | self._launch()))
        with (scratch / "log").open("wb") as log:
            return subprocess.Popen(
                [self.target.python, "-P", own_packages()["vllm_harness"] / "inside" / "boot.py"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=scratch,
                env=worker_environment(self.spec, scratch),
                pass_fds=tuple(channels.values()),
                start_new_session=True,
            )

    def run(self, case: Case, timeout: float, *, fresh: bool) -> Outcome:
        if not self._started:
            self._await_start()
        reply = self._ask({"case": case.to_json(), "timeout": timeout, "fresh": fresh})
        if "fatal" in reply:
            raise HarnessError(reply["fatal"])
        if "outcome" not in reply:
            raise WorkerLost
        # Facts are plain data already, and the bulk of a reply.
        facts = reply.get("facts", {})
        if recorded := reply.get(PROBES):
            self._carried = recorded.setdefault("carried", self._carried)  # it is sent only when it changes
            facts[PROBES] = recorded
        return dataclasses.replace(from_plain(Outcome, reply["outcome"]), facts=facts)

    def kill(self) -> None:
        """Safe from any thread: whoever is waiting on this worker gets WorkerLost."""
        if self._process is None or self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._handle.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        if self._process:
            self._process.wait()
        self._let_go()
        shutil.rmtree(self._handle.scratch, ignore_errors=True)

    def retire(self) -> None:
        """For an idle worker: leave it to a later command if the user asked for that, and else end it."""
        with contextlib.suppress(WorkerLost):
            if self._key and "files" in (loaded := self._ask({})):
                watched = warm.watched_paths(self.target, loaded["files"], loaded["folders"])
                if warm.keep(self._key, self._handle, watched):
                    warm.disown(self._process)
                    self._let_go()
                    return
        self.close()

    def _let_go(self) -> None:
        for stream in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                stream.close()
        os.close(self._handle.lifeline)

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
        return self._reply()

    def _await_start(self) -> None:
        if wait_for(self._replies, _START_SECONDS):
            cause = self._reply().get("fatal")
        else:
            cause = f"it was still importing after {_START_SECONDS} s"
        if cause and self.target.base and "No module named" in cause:
            cause += "; add it to the tree's requirements/, or give --base an environment that has it"
        if cause:
            raise BrokenTarget(f"cannot start a worker on {self.target.describe()}: {cause}")
        self._started = True

    def _reply(self) -> dict[str, Any]:
        wait_for(self._replies)
        line = self._replies.readline()
        if line.endswith(b"\n"):
            reply: dict[str, Any] = json.loads(line)
            return reply
        status = self._process.wait() if self._process else -signal.SIGKILL
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            raise WorkerLost
        last_words = Path(self._handle.scratch, "log").read_text(errors="replace").strip().rpartition("\n")[2]
        ending = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return {"fatal": f"the worker {ending}" + (f": {last_words}" if last_words else "")}
