"""Runs a user's own command on the software GPU."""

from __future__ import annotations

import ctypes
import functools
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from vllm_harness.errors import HarnessError
from vllm_harness.gpu.models import Gpu
from vllm_harness.records.execution import Entry, ExecSetup, read_journal
from vllm_harness.targets.extras import install_beside, is_tied_to_binaries
from vllm_harness.targets.releases import Say
from vllm_harness.targets.target import Target
from vllm_harness.targets.testing_tools import tools_for_tests
from vllm_harness.workers.virtual_environment import create_environment

_HANDED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_SET_PARENT_DEATH_SIGNAL = 1
_GRACE_TURNS = 10  # of half a second


@dataclass(frozen=True)
class Execution:
    own_status: int  # the command's
    entries: list[Entry]  # but for those that pytest has judged

    def texts(self, kind: str) -> list[str]:
        return list(dict.fromkeys(entry.text for entry in self.entries if entry.kind == kind))

    @property
    def exit_status(self) -> int:
        return 2 if self.texts("unsupported") else self.own_status or int(bool(self.texts("fault")))


def parse_packages(texts: Sequence[str]) -> list[Requirement]:
    try:
        packages = [Requirement(text) for text in texts]
    except InvalidRequirement as error:
        problem = " ".join(str(error).split())
        raise HarnessError(f"--with takes a package such as einops or 'ray>=2.40': {problem}") from None
    for package in packages:
        if package.url:
            raise HarnessError(f"--with takes a package by name and version, and {package.name} has a URL")
        if is_tied_to_binaries(package):
            raise HarnessError(f"--with cannot change {package.name}: vLLM's binaries were built against it")
    return packages


def run_exec(
    target: Target,
    command: Sequence[str],
    gpu: Gpu | None,
    *,
    memory_mib: int = 0,
    count: int = 1,
    packages: Sequence[Requirement] = (),
    say: Say,
) -> Execution:
    """Run a command in the working directory, with this process's streams. `gpu` is None for a real one."""
    extras = [install_beside(packages, target, say, "the packages of --with"), _test_tools(target, say)]
    checkout = Path(target.name) if target.base and not target.commit else None
    with tempfile.TemporaryDirectory(prefix="vllm-harness-", ignore_cleanup_errors=True) as folder:
        setup = ExecSetup(gpu.name if gpu else "", memory_mib, count, folder, str(checkout or ""))
        variables = create_environment(target, setup, extras)
        if shutil.which(command[0], path=variables["PATH"]) is None:
            hint = f"; write `python {command[0]}`" if command[0].endswith(".py") else ""
            raise HarnessError(f"there is no command {command[0]!r}{hint}")
        journal = Path(folder, "journal")
        status = _run_in_front(command, variables, journal)
        return Execution(status, read_journal(journal)[0])


def _test_tools(target: Target, say: Say) -> Path | None:
    try:
        return install_beside(tools_for_tests(Path.cwd()), target, say, "what vLLM's tests need")
    except HarnessError as error:  # the command may well not be a test
        say(f"Going on without them: {error}")
        return None


def _run_in_front(command: Sequence[str], variables: dict[str, str], journal: Path) -> int:
    """The command keeps the terminal, which sends it Ctrl-C itself. A signal from a process is handed on.

    Once a process of its own has been stopped as unsupported, it is soon ended: it may wait for ever.
    """
    last_words = iter([*[0] * _GRACE_TURNS, signal.SIGTERM, *[0] * _GRACE_TURNS])
    awaited = {*_HANDED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        child = subprocess.Popen(command, env=variables, preexec_fn=functools.partial(_become_child, mask))
        while child.poll() is None:
            received = signal.sigtimedwait(awaited, 0.5)
            if received and received.si_signo in _HANDED_ON and received.si_pid:
                child.send_signal(received.si_signo)
            elif not received and _has_lost_a_process(child.pid, journal):
                child.send_signal(next(last_words, signal.SIGKILL))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _has_lost_a_process(command: int, journal: Path) -> bool:
    return any(entry.kind == "unsupported" and entry.process != command for entry in read_journal(journal)[0])


def _become_child(mask: set[int | signal.Signals]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
