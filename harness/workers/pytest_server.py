"""A process that runs a tree's own tests on the software GPU, as the controller sees it."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import cache_folder
from vllm_harness.records.execution import ExecSetup
from vllm_harness.records.probes import ARRAY_TYPE, LINE, Probes, kind_of
from vllm_harness.records.testing import PytestJob, PytestResult
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.targets.extras import install_beside
from vllm_harness.targets.releases import Say
from vllm_harness.targets.target import Target
from vllm_harness.targets.testing_tools import tools_for_tests
from vllm_harness.workers.deadline import wait_for
from vllm_harness.workers.environment import worker_environment
from vllm_harness.workers.virtual_environment import create_environment

TEST_SECONDS = 90.0  # for one test, or for collecting one file
_START_SECONDS, _PATIENCE_SECONDS, _MOST_BYTES = 900.0, 10.0, 8 << 30
_FOR_DOWNLOADS = ("HF_", "HUGGING", "SSL_CERT", "REQUESTS_CA", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class PytestServer:
    """Thread-safe. It works on a copy of the tests, since they may write beside themselves."""

    def __init__(
        self,
        target: Target,
        files: Mapping[str, bytes],
        probes: Probes | None,
        gpu: str,
        hub: Path | None,
        say: Say,
    ) -> None:
        """`hub` is the Hub cache that the tests read offline. With none, they may download."""
        self._folder = Path(tempfile.mkdtemp(prefix="vllm-harness-"))
        self._control, theirs = socket.socketpair()
        try:
            tree, home = self._folder / "tree", self._folder / "home"
            home.mkdir()
            for name, content in files.items():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).write_bytes(content)
            (tree / "vllm").symlink_to(target.package)
            tools = install_beside(tools_for_tests(tree), target, say, "what vLLM's tests need")
            watched = vars(probes) | {"cache": str(cache_folder("probed"))} if probes else None
            setup = ExecSetup(gpu, 0, 1, str(self._folder), "", bool(hub), watched)
            variables = create_environment(target, setup, [tools], _variables(home, hub))
            with (self._folder / "log").open("wb") as log:
                self._process = subprocess.Popen(
                    ["python", "-P", "-m", "vllm_harness.inside.testing.server", str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=tree,
                    env=variables,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        finally:
            theirs.close()
        self._children: set[int] = set()

    def run(
        self, job: PytestJob, on_start: Callable[[str], None], on_result: Callable[[PytestResult], None]
    ) -> int:
        """Return how many of the job's tests there was no time for."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # if the server has died, nothing comes back
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        with ours:
            messages, running = _messages(ours), job.file
            child = self._await_child(messages)
            try:
                ours.sendall(json.dumps(vars(job)).encode() + b"\n")
                began = time.monotonic()
                for message in messages:
                    if "left" in message:
                        return int(message["left"])
                    if "started" in message:
                        on_start(running := message["started"])
                        began = time.monotonic()
                    elif "result" in message:
                        on_result(PytestResult(**message["result"]))
                    elif (
                        job.is_guess
                        and running != job.file
                        and self._is_wasted(child, time.monotonic() - began)
                    ):
                        return 0
                    elif stopped := _overrun(running, child, time.monotonic() - began):
                        on_result(dataclasses.replace(stopped, gpu=job.gpu))
                        return 0
                on_result(PytestResult(running, "died", "its process died", gpu=job.gpu))
                return 0
            finally:
                self._children.discard(child)
                _kill(child)

    def close(self) -> None:
        self._control.close()
        for process in (self._process.pid, *list(self._children)):
            _kill(process)
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _is_wasted(self, child: int, seconds: float) -> bool:
        """Whether a test is slow, and nothing in its file has yet run a changed statement."""
        if seconds < _PATIENCE_SECONDS:
            return False
        log = (self._folder / "home" / f"{child}.probes").read_bytes()
        return all(kind_of(number) != LINE for number in array.array(ARRAY_TYPE, log))

    def _await_child(self, messages: Iterator[dict[str, Any]]) -> int:
        ends = time.monotonic() + _START_SECONDS
        for message in messages:
            if message:
                self._children.add(child := int(message["process"]))
                return child
            if time.monotonic() > ends:
                break
        log = self._folder / "log"
        last_words = log.read_text(errors="replace").strip().rpartition("\n")[2] if log.exists() else ""
        raise HarnessError(f"pytest did not start: {last_words or 'it said nothing'}")


def _messages(channel: socket.socket) -> Iterator[dict[str, Any]]:
    """Yield what the child sends, and an empty message for each second in which it is silent."""
    pending = b""
    with contextlib.suppress(ConnectionError):
        while True:
            if not wait_for(channel, 1):
                yield {}
            elif received := channel.recv(1 << 20):
                *lines, pending = (pending + received).split(b"\n")
                yield from map(json.loads, lines)
            else:
                return


def _overrun(test: str, child: int, seconds: float) -> PytestResult | None:
    with contextlib.suppress(OSError):
        if (
            int(Path(f"/proc/{child}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            > _MOST_BYTES
        ):
            return PytestResult(test, "unsupported", "it takes over 8 GiB")
    is_late = seconds > TEST_SECONDS
    return PytestResult(test, "hung", f"it does not end within {TEST_SECONDS:.0f} s") if is_late else None


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _variables(home: Path, hub: Path | None) -> dict[str, str]:
    """Return a worker's environment variables. The user's token and proxies go along only for downloads."""
    from huggingface_hub import constants

    variables = worker_environment(WorkerSpec(""), home) | {
        "HF_HUB_CACHE": str(hub or constants.HF_HUB_CACHE)
    }
    del variables["VLLM_WORKER_MULTIPROC_METHOD"]
    if not hub:
        del variables["HF_HUB_OFFLINE"]
        variables |= {
            name: value for name, value in os.environ.items() if name.upper().startswith(_FOR_DOWNLOADS)
        }
        variables["HF_TOKEN_PATH"] = constants.HF_TOKEN_PATH
    return variables
