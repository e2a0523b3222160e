"""One side of a change as git and the disk hold it, with every file. Reading it installs nothing."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vllm_harness.errors import HarnessError
from vllm_harness.targets.git import blob_name, git, read_blobs, resolve_commit
from vllm_harness.targets.releases import RELEASE
from vllm_harness.targets.resolve import split_git_reference

_MADE_HERE = ("__pycache__", "build", "node_modules")


@dataclass(frozen=True)
class Checkout:
    root: Path
    commit: str = ""  # none for the files on disk

    @classmethod
    def named(cls, spec: str | None) -> Self | None:
        """Return the source tree or the commit that a target names, or None for any other kind of target."""
        if spec is None or RELEASE.fullmatch(spec):
            return None
        if ((path := Path(spec).expanduser().absolute()) / "vllm/__init__.py").is_file():
            return cls(path)
        reference = None if path.exists() else split_git_reference(spec)
        return cls(reference[0], resolve_commit(*reference)) if reference else None

    @property
    def name(self) -> str:
        return f"{self.root}@{self.commit}" if self.commit else str(self.root)

    @functools.cached_property
    def tip(self) -> str:
        """The commit that it is, or that its files started from. Empty if git does not hold it."""
        with contextlib.suppress(HarnessError):
            if not self.commit and (self.root / ".git").exists():
                return resolve_commit(self.root, "HEAD")
        return self.commit

    @functools.cached_property
    def blobs(self) -> dict[str, str]:
        """Each file's path, with the name that git gives to its content."""
        if self.commit:
            entries = (line.split("\t", 1) for line in self._lines("ls-tree", "-r", "-z", self.commit))
            return {path: header.split()[2] for header, path in entries if header.startswith("100")}
        paths = self._lines("ls-files", "-z", "-co", "--exclude-standard") if self.tip else self._walked()
        files = {path: self.root / path for path in paths}
        return {path: blob_name(file) for path, file in files.items() if file.is_file()}

    def read(self, paths: Iterable[str]) -> dict[str, bytes]:
        """A file that it lacks is empty."""
        present = {path: self.blobs.get(path) for path in paths}
        if self.commit:
            contents = read_blobs(self.root, filter(None, present.values()))
            return {path: contents[blob] if blob else b"" for path, blob in present.items()}
        return {path: (self.root / path).read_bytes() if blob else b"" for path, blob in present.items()}

    def differing(self, other: Checkout) -> list[str]:
        paths = self.blobs.keys() | other.blobs.keys()
        return sorted(path for path in paths if self.blobs.get(path) != other.blobs.get(path))

    def as_parent_of(self, head: Checkout) -> Checkout:
        """Return where `head` branched off. What the base has gained since then, `head` has not undone."""
        with contextlib.suppress(HarnessError):
            if self.commit and head.tip:
                fork = git(head.root, "merge-base", self.commit, head.tip).decode().strip()
                # A head that is only an earlier commit has made no change but to go back.
                if fork != head.tip or (not head.commit and head.differing(Checkout(head.root, fork))):
                    return Checkout(head.root, fork)
        return self

    def _lines(self, *arguments: str) -> list[str]:
        return os.fsdecode(git(self.root, *arguments)).split("\0")[:-1]

    def _walked(self) -> Iterable[str]:
        for folder, subfolders, names in os.walk(self.root):
            subfolders[:] = [name for name in subfolders if name[0] != "." and name not in _MADE_HERE]
            yield from (
                os.path.relpath(Path(folder, name), self.root) for name in names if name[-3:] != ".so"
            )
