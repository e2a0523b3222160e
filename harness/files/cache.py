"""The one folder in which the harness keeps what it can make again."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    chosen = os.environ.get("VLLM_HARNESS_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("vllm-harness")


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    hold(folder)
    folder.mkdir(exist_ok=True)
    return folder


def use_marker(folder: Path) -> Path:
    """Locked by every process that uses the folder. Its time is that of the latest use."""
    return folder.with_name(f".{folder.name}.in-use")


@functools.cache
def hold(folder: Path) -> None:
    """Keep `cache prune` off the folder until this process ends."""
    with contextlib.suppress(OSError):  # a cache that cannot be written cannot be pruned either
        descriptor = os.open(use_marker(folder), os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)


def recent_file(folder: str, name: str, kept: int = 6) -> Path:
    """A path in a folder of the cache, from which all but the files last asked for are removed."""
    path = cache_folder(folder) / name
    with contextlib.suppress(OSError):
        if path.exists():
            path.touch()
        others = (item for item in path.parent.iterdir() if item != path and item.name.isalnum())
        for old in sorted(others, key=lambda item: -item.stat().st_mtime)[kept - 1 :]:
            old.unlink()
    return path
