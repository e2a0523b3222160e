"""One worker process, as the controller sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import from_plain
from vllm_harness.targets.target import Target
from vllm_harness.workers.environment import worker_environment

_PACKAGES = ("vllm_harness", "vllm_harness.strategies", "vllm_harness.kernels", "vllm_harness.golden")
_START_SECONDS = 900
_MINIMUM_FREE_BYTES = 16 << 20


class BrokenTarget(HarnessError):
    """A worker cannot start on this target."""


class WorkerLost(Exception):
    """The worker, or the child that had the case, was killed from outside."""


class Worker:
    def __init__(self, target: Target, spec: WorkerSpec) -> None:
        self.target, self.spec = target, spec
        self._started = False
        self._scratch = Path(tempfile.mkdtemp(prefix="vllm-harness-"))
        request_out, request_in = os.pipe()
        reply_out, reply_in = os.pipe()
        lifeline_out, self._lifeline = os.pipe()
        self._requests, self._replies = os.fdopen(request_in, "wb"), os.fdopen(reply_out, "rb")
        theirs = {"requests": request_out, "replies": reply_in, "lifeline": lifeline_out}
        try:
            self._process = self._spawn(theirs)
        except BaseException:
            self._release()
            raise
        finally:
            for descriptor in theirs.values():
                os.close(descriptor)

    def _spawn(self, channels: dict[str, int]) -> subprocess.Popen[bytes]:
        # With no room, imports fail in ways that would be blamed on the target.
        if shutil.disk_usage(self._scratch).free < _MINIMUM_FREE_BYTES:
            raise HarnessError(
                f"the disk that holds {self._scratch.parent} is full; free some, or set TMPDIR"
            )
        packages = {name: str(Path(import_module(name).__file__ or "").parent) for name in _PACKAGES}
        python_path = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        launch = {
            **channels,
            "packages": packages,
            "overlay": str(self.target.package.parent) if self.target.base else "",
            "plugin_path": [str(Path(entry).absolute()) for entry in (".", *python_path)],
            "handler": self.spec.handler,
            "setup": dict(self.spec.setup),
        }
        with (self._scratch / "log").open("wb") as log:
            return subprocess.Popen(
                [
                    self.target.python,
                    "-P",
                    Path(packages["vllm_harness"], "inside", "boot.py"),
                    json.dumps(launch),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._scratch,
                env=worker_environment(self.spec, self._scratch),
                pass_fds=tuple(channels.values()),
                start_new_session=True,
            )

    def run(self, case: Case, timeout: float, *, fresh: bool) -> Outcome:
        if not self._started:
            self._await_start()
        request = {"case": case.to_json(), "timeout": timeout, "fresh": fresh}
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
        reply = self._reply()
        if "fatal" in reply:
            raise HarnessError(reply["fatal"])
        if "outcome" not in reply:
            raise WorkerLost
        # Facts are plain data already, and the bulk of a reply.
        return dataclasses.replace(from_plain(Outcome, reply["outcome"]), facts=reply.get("facts", {}))

    def kill(self) -> None:
        """Safe from any thread: whoever is waiting on this worker gets WorkerLost."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._release()

    def _release(self) -> None:
        for stream in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                stream.close()
        os.close(self._lifeline)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _await_start(self) -> None:
        if select.select([self._replies], [], [], _START_SECONDS)[0]:
            cause = self._reply().get("fatal")
        else:
            cause = f"it was still importing after {_START_SECONDS} s"
        if cause:
            raise BrokenTarget(f"cannot start a worker on {self.target.describe()}: {cause}")
        self._started = True

    def _reply(self) -> dict[str, Any]:
        line = self._replies.readline()
        if line.endswith(b"\n"):
            reply: dict[str, Any] = json.loads(line)
            return reply
        status = self._process.wait()
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            raise WorkerLost
        last_words = (self._scratch / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        ending = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return {"fatal": f"the worker {ending}" + (f": {last_words}" if last_words else "")}
