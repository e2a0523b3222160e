"""The source of one target, read once and only as far as it is needed."""

from __future__ import annotations

import functools
import hashlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from vllm_harness.inside.places import Outline
from vllm_harness.targets.overlay import package_files
from vllm_harness.targets.target import Target
from vllm_harness.workers.environment import own_packages

_PROSE = (".md", ".rst", ".pyi", ".pyc", ".orig", ".rej", ".swp", "~")
_digests: dict[tuple[int, ...], str] = {}  # two sides share most of their files


class Tree:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.files = {
            name: path for name, path in package_files(target.package).items() if not name.endswith(_PROSE)
        }
        self.digests = {name: digest_of(path) for name, path in self.files.items()}
        self._outlines: dict[str, Outline | None] = {}

    def source(self, file: str) -> bytes:
        try:
            return self.files[file].read_bytes()
        except (KeyError, OSError):
            return b""

    def outline(self, file: str) -> Outline | None:
        """None if it does not parse. A file that is not there is an empty one."""
        if file not in self._outlines:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._outlines[file] = Outline(file, self.source(file))
            except (SyntaxError, ValueError):
                self._outlines[file] = None
        return self._outlines[file]

    def is_as_it_was(self, file: str) -> bool:
        return file in self.files and digest_of(self.files[file]) == self.digests[file]

    @functools.cached_property
    def environment(self) -> str:
        """Names the interpreter and what is installed beside it."""
        python = (self.target.base or self.target).python
        records = sorted(python.parents[1].glob("lib*/python*/*-packages/*.dist-info"))
        installed = (f"{path.name} {digest_of(path / 'RECORD')}" for path in records)
        return joint_digest([str(python), os.path.realpath(python), str(self.target.extras), *installed])

    def surroundings(self) -> str:
        """Names all that decides what a case does, but for vLLM's Python."""
        data = sorted(f"{name} {digest}" for name, digest in self.digests.items() if not name.endswith(".py"))
        return joint_digest([self.environment, _own_digest(), *data])


def digest_of(path: Path) -> str:
    """A library is too large to read, and is not edited in place."""
    try:
        status = path.stat()
        if path.suffix == ".so":
            return f"{path.resolve()} {status.st_size}"
        if (stamp := (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)) not in _digests:
            _digests[stamp] = hashlib.sha1(path.read_bytes(), usedforsecurity=False).hexdigest()
        return _digests[stamp]
    except OSError:
        return ""


def joint_digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:24]


def _own_digest() -> str:
    files = (item for folder in own_packages().values() for item in sorted(package_files(folder).items()))
    return joint_digest(f"{name} {digest_of(path)}" for name, path in files)
