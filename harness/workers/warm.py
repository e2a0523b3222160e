"""Workers that outlive a command. One is taken up again only if nothing that it has loaded has changed."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.targets.target import Target
from vllm_harness.workers.environment import own_packages, worker_environment

MOST_KEPT = 4  # for one user; each holds about a gigabyte
_ANSWER_SECONDS = 10
_LONGEST_IDLE_SECONDS = 30 * 86400
_CLOCK_TICK_NS = 20_000_000  # a file's times lag the clock by up to a tick of the kernel
_idle_seconds = 0.0

Stamp = list[int] | None


@dataclass(frozen=True)
class Handle:
    """A running worker. It ends once no process holds `lifeline`."""

    requests: int
    replies: int
    lifeline: int
    pid: int
    scratch: str
    began: int  # in nanoseconds, as files have it


def idle_seconds() -> float:
    return _idle_seconds


@contextlib.contextmanager
def keeping_warm(seconds: float) -> Iterator[None]:
    global _idle_seconds
    if seconds:
        _private_folder()
    before, _idle_seconds = _idle_seconds, min(seconds, _LONGEST_IDLE_SECONDS)
    try:
        yield
    finally:
        _idle_seconds = before


def key_of(target: Target, spec: WorkerSpec, launch: dict[str, Any]) -> str:
    """All that a worker is started with. A folder that was swapped for another has other inodes."""
    roots = [_stamp(str(path)) for path in (target.python, target.package / "__init__.py")]
    inodes = [stamp and stamp[0] for stamp in roots]
    parts = [str(target.python), str(target.package), inodes, launch, worker_environment(spec, Path())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def watched_paths(target: Target, files: Iterable[str], search_path: Iterable[str]) -> set[str]:
    """A folder's own times tell of a file that was added, removed or replaced."""
    paths = {*files, *search_path}
    for folder in filter(os.path.isdir, search_path):
        paths.update(
            entry.path for entry in os.scandir(folder) if entry.name.endswith((".pth", ".dist-info"))
        )
    for root in (target.package, *own_packages().values()):
        for folder, subfolders, names in os.walk(root, followlinks=True):
            here = Path(folder).resolve()
            subfolders[:] = [
                name
                for name in subfolders
                if name != "__pycache__" and not here.is_relative_to((here / name).resolve())
            ]
            paths.update([folder, *(f"{folder}/{name}" for name in names)])
    return paths


def keep(key: str, handle: Handle, watched: Iterable[str]) -> bool:
    """False if it cannot be kept, as when a file changed while it ran."""
    stamps = {path: _stamp(path) for path in watched if not path.startswith(handle.scratch)}
    if any(stamp and stamp[-1] >= handle.began - _CLOCK_TICK_NS for stamp in stamps.values()):
        return False
    folder = _private_folder()
    for oldest in _sockets(folder)[MOST_KEPT - 1 :]:
        _end(oldest)
    record = {"pid": handle.pid, "scratch": handle.scratch, "began": handle.began, "stamps": stamps}
    path = folder / f"{key}.{uuid.uuid4().hex[:8]}"
    with socket.socket(socket.AF_UNIX) as listener, _short(path) as address:
        listener.bind(address)
        listener.listen()
        passed = (listener.fileno(), handle.requests, handle.replies, handle.lifeline)
        script = Path(__file__).with_name("keeper.py")
        keeper = subprocess.run(
            [sys.executable, "-I", "-S", script, path, str(_idle_seconds), *map(str, passed)],
            input=json.dumps(record).encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            pass_fds=passed,
            start_new_session=True,
        )
    return keeper.returncode == 0


def disown(process: subprocess.Popen[bytes] | None) -> None:
    """If this process outlives the worker after all, it must still reap it."""
    if process:
        threading.Thread(target=process.wait, daemon=True).start()


def take(key: str) -> Handle | None:
    for path in _sockets(_private_folder()):
        if path.name.startswith(f"{key}.") and (kept := _collect(path)):
            handle, stamps = kept
            if all(_stamp(path) == stamp for path, stamp in stamps.items()):
                return handle
            _drop(handle)
    return None


def end_all() -> int:
    return sum(map(_end, _sockets(_private_folder())))


def _end(path: Path) -> bool:
    if kept := _collect(path):
        _drop(kept[0])
    return bool(kept)


def _drop(handle: Handle) -> None:
    for descriptor in (handle.requests, handle.replies, handle.lifeline):
        os.close(descriptor)


def _collect(path: Path) -> tuple[Handle, dict[str, Stamp]] | None:
    """None if another command was quicker, or the keeper is gone."""
    pipes: list[int] = []
    try:
        with socket.socket(socket.AF_UNIX) as connection, _short(path) as address:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(address)
            pipes = socket.recv_fds(connection, 1, 3)[1]
            with connection.makefile("rb") as stream:
                record = json.load(stream)
        for descriptor in pipes:
            os.set_inheritable(descriptor, False)
        stamps = record.pop("stamps")
        return Handle(*pipes, **record), stamps  # type: ignore[arg-type]
    except (OSError, ValueError, TypeError):
        for descriptor in pipes:
            os.close(descriptor)
        return None
    finally:
        path.unlink(missing_ok=True)


def _stamp(path: str) -> Stamp:
    """The last is the time of any change, which no copy or `touch` can set back."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_ctime_ns]


def _sockets(folder: Path) -> list[Path]:
    """The newest first."""
    return sorted(folder.iterdir(), key=lambda path: -(_stamp(str(path)) or [0])[-1])


@contextlib.contextmanager
def _short(path: Path) -> Iterator[str]:
    """A socket's address has room for only 107 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"vllm-harness-warm-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise HarnessError(f"{folder} is not private to you, so it cannot hold warm workers; set TMPDIR")
    return folder
