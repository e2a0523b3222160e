"""What the cache holds, and the removal of what no run is using."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_harness.files.cache import cache_root, use_marker
from vllm_harness.targets.releases import INSTALLED, READY, is_installed, releases_folder


@dataclass(frozen=True)
class Part:
    """A release, or one of the cache's other folders."""

    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_release(self) -> bool:
        return self.folder.parent == releases_folder()

    @property
    def is_unfinished(self) -> bool:
        return self.is_release and not is_installed(self.folder)

    def last_used(self) -> float:
        marker = use_marker(self.folder)
        return (marker if marker.exists() else self.folder).stat().st_mtime

    def is_in_use(self) -> bool:
        with self._claimed() as claimed:
            return not claimed

    def size(self) -> tuple[int, int]:
        """Bytes in all, and those of them in files that have no other link, as uv's cache makes."""
        total = own = 0
        for folder, _, names in os.walk(self.folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(f"{folder}/{name}")
                    total += status.st_size
                    own += status.st_size if status.st_nlink == 1 else 0
        return total, own

    def remove(self) -> bool:
        """False if it is in use."""
        with self._claimed() as claimed:
            if claimed:
                (self.folder / READY).unlink(missing_ok=True)  # first, in case the rest is interrupted
                shutil.rmtree(self.folder)
                bytecode = cache_root() / "bytecode" / self.folder.relative_to("/")
                shutil.rmtree(bytecode, ignore_errors=True)
            return claimed

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[bool]:
        marker, used = use_marker(self.folder), self.last_used()
        with marker.open("ab") as stream:
            os.utime(marker, (used, used))  # looking is no use, even if it had to make the marker
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
            else:
                yield True


def cache_parts() -> list[Part]:
    """Only what the harness made, in case VLLM_HARNESS_CACHE names a folder that holds other things."""
    releases = [folder for folder in releases_folder().glob("*") if INSTALLED.fullmatch(folder.name)]
    others = [folder for folder in cache_root().glob("*") if use_marker(folder).exists()]
    folders = (*sorted(releases), *sorted(others))
    return [Part(folder) for folder in folders if folder.is_dir() and not folder.is_symlink()]
