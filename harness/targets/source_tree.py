"""A source tree or a commit, with the files beside its `vllm/` that say what it needs."""

from __future__ import annotations

import contextlib
import functools
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.targets.fingerprints import DESCRIBING, Declarations, declarations_in
from vllm_harness.targets.git import commit_files, git
from vllm_harness.targets.overlay import Files, package_files

_MAIN_BRANCHES = ("upstream/main", "origin/main", "main")


@dataclass(frozen=True)
class SourceTree:
    root: Path
    commit: str = ""  # none for the files on disk

    @property
    def name(self) -> str:
        return f"{self.root}@{self.commit}" if self.commit else str(self.root)

    @functools.cached_property
    def files(self) -> Files:
        return commit_files(self.root, self.commit) if self.commit else package_files(self.root / "vllm")

    @functools.cached_property
    def declarations(self) -> Declarations:
        if self.commit:
            found = commit_files(self.root, self.commit, DESCRIBING)
        else:
            folders = (
                self.root.iterdir(),
                *((self.root / name).rglob("*") for name in ("requirements", "csrc")),
            )
            paths = {str(path.relative_to(self.root)): path for folder in folders for path in folder}
            found = {
                name: path for name, path in paths.items() if DESCRIBING.fullmatch(name) and path.is_file()
            }
        return declarations_in({name: path.read_bytes() for name, path in found.items()})

    @property
    def version(self) -> str:
        """What a build or a source distribution has written into it, if either has."""
        file = self.files.get("vllm/_version.py")
        found = file and re.search(rb"""(?m)^(?:\w+ = )+["'](\d[^"']*)""", file.read_bytes())
        return found[1].decode() if found else ""

    def commits(self) -> list[str]:
        """Return its own commit, and then where it left vLLM's main branch. None if git does not hold it."""
        found = []
        for arguments in (("rev-parse",), *(("merge-base", branch) for branch in _MAIN_BRANCHES)):
            with contextlib.suppress(HarnessError):
                if self.commit or (self.root / ".git").exists():
                    found.append(git(self.root, *arguments, self.commit or "HEAD").decode().strip())
        return list(dict.fromkeys(found))
