"""The forked process that runs cases, so that a crash or a hang costs one case and one fork."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import faulthandler
import gc
import json
import os
import re
import select
import signal
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from vllm_harness.errors import HarnessError
from vllm_harness.gpu.errors import Unsupported
from vllm_harness.gpu.own_work import forget_own_work, own_work
from vllm_harness.inside.errors import STAGE_FILE, one_line, vllm_path
from vllm_harness.inside.handler import Handler
from vllm_harness.inside.imports import import_failures
from vllm_harness.inside.probes import begin_case
from vllm_harness.records.outcome import HANG, ErrorSite, Outcome
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import to_plain

MEMORY_LIMIT = 8 << 30
_STACK_FILE = Path("stack")
_LAST, _MORE = b"0", b"1"  # a reply's first byte: whether the child takes another case


class Child:
    def __init__(self, handler: Handler, inherited: Iterable[int]) -> None:
        request_out, request_in = os.pipe()
        reply_out, reply_in = os.pipe()
        forget_own_work()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                for descriptor in (*inherited, request_in, reply_out):
                    os.close(descriptor)
                _run_cases(handler, os.fdopen(request_out, "rb"), os.fdopen(reply_in, "wb"))
            finally:
                os._exit(1)
        os.close(request_out)
        os.close(reply_in)
        self._requests, self._replies = os.fdopen(request_in, "wb"), os.fdopen(reply_out, "rb")
        self._status: int | None = None
        self.alive = True

    def run(self, request: bytes, timeout: float) -> bytes:
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(request)
            self._requests.flush()
        outcome = self._wait(timeout)
        if outcome is None:
            reply = self._replies.readline() if self._status is None else b""
            if reply.endswith(b"\n"):
                if reply[:1] == _LAST:
                    self.kill()
                return reply[1:]
            outcome = self._cause_of_death()
        self.kill()
        return _encode({"outcome": to_plain(outcome)} if outcome else {"killed": True})

    def kill(self) -> None:
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)
            self._status = os.waitpid(self.pid, 0)[1]
        self.alive = False
        for stream in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                stream.close()

    def _wait(self, timeout: float) -> Outcome | None:
        """Return None once the child has replied or died, or an outcome if it has to be stopped.

        vLLM and the harness each get `timeout`, and only vLLM's time can make a hang.
        """
        looked: float | None = None
        spent: dict[str, float] = collections.defaultdict(float)  # by own work; vLLM's is under ""
        while not select.select([self._replies], [], [], 0.2)[0]:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:  # dead, though a process that it started still holds the pipe open
                self._status = status
                break
            now, doing = self._clock(), own_work()
            spent[doing] += now - (looked or now)
            looked = now
            if self._resident_bytes() > MEMORY_LIMIT:
                cause = f"the case needs over {MEMORY_LIMIT >> 30} GiB of memory"
                return Outcome("unsupported", _stage(), f"{cause} while {doing}" if doing else cause)
            if spent[""] > timeout:
                self._ask_for_stack()
                return _crash(HANG, f"no result after {timeout:g} s")
            if sum(spent.values()) - spent[""] > timeout:
                longest = max(filter(None, spent), key=spent.__getitem__)
                cause = f"the harness's own work takes over {timeout:g} s, most of it {longest}"
                return Outcome("unsupported", _stage(), cause, ErrorSite(HANG))
        return None

    def _ask_for_stack(self) -> None:
        os.kill(self.pid, signal.SIGUSR2)
        for _ in range(50):  # on a busy machine it may be a while before the child gets to write it
            written = _STACK_FILE.exists() and _STACK_FILE.stat().st_size
            time.sleep(0.1)
            if written:
                return

    def _clock(self) -> float:
        """Seconds, less those spent queueing for a core: a busy machine must not look like a hang."""
        try:
            queued = int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[1]) / 1e9
        except (OSError, IndexError):
            queued = 0.0
        return time.monotonic() - queued

    def _resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def _cause_of_death(self) -> Outcome | None:
        """None if it was killed from outside, which says nothing about vLLM."""
        if self._status is None:
            self._status = os.waitpid(self.pid, 0)[1]
        code = os.waitstatus_to_exitcode(self._status)
        if code >= 0:
            return _crash("Exit", f"the process exited with status {code}")
        if -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            return None
        name = signal.Signals(-code).name
        if doing := own_work(of=self.pid):
            return Outcome("unsupported", _stage(), f"the harness died of {name} while {doing}")
        return _crash(name, f"the process died of {name}")


def _run_cases(handler: Handler, requests: BinaryIO, replies: BinaryIO) -> None:
    gc.enable()
    STAGE_FILE.unlink(missing_ok=True)
    stack = _STACK_FILE.open("w")
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stack, all_threads=False)
    for line in requests:
        case = Case.from_json(json.loads(line)["case"])
        more = False
        begin_case()
        try:
            with import_failures() as failures:
                outcome = handler.run(case)
            outcome = dataclasses.replace(outcome, import_failures=tuple(failures))
            reply = _encode(
                {"outcome": to_plain(dataclasses.replace(outcome, facts={})), "facts": outcome.facts}
            )
            more = handler.reusable(case, outcome)
        except Unsupported as gap:
            reply = _encode({"outcome": to_plain(Outcome("unsupported", _stage(), str(gap)))})
        except (HarnessError, OSError) as error:
            reply = _encode({"fatal": one_line(error)})
        except BaseException as error:
            site = ErrorSite(type(error).__name__, traceback=traceback.format_exc())
            cause = f"the harness failed: {one_line(error)}"
            reply = _encode({"outcome": to_plain(Outcome("unsupported", _stage(), cause, site))})
        replies.write((_MORE if more else _LAST) + reply)
        replies.flush()


def _encode(reply: dict[str, Any]) -> bytes:
    return json.dumps(reply).encode() + b"\n"


def _stage() -> str:
    return STAGE_FILE.read_text().strip() if STAGE_FILE.exists() else "run"


def _crash(name: str, message: str) -> Outcome:
    stack = _STACK_FILE.read_text(errors="replace") if _STACK_FILE.exists() else ""
    for file, line, function in re.findall(r'File "(.*)", line (\d+) in (\S+)', stack):  # innermost first
        if path := vllm_path(file):
            site = ErrorSite(name, path, function, int(line), template=name, traceback=stack)
            return Outcome("crashed", _stage(), message, site)
    return Outcome("crashed", _stage(), message, ErrorSite(name, template=name, traceback=stack))
