"""Reads, out of a repository, the commits that fixed something in given files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vllm_harness.targets.git import fetch_blobs, git

_FIX = re.compile(r"\b(bug|hot)?[ _-]?fix(es|ed|ing)?\b|\bbug\b", re.IGNORECASE)
_NO_FIX = re.compile(r"^(\[[^]]*\]\s*)*\[?(revert|reapply|reland)", re.IGNORECASE)
_LOG = ("log", "--no-show-signature", "--raw", "--no-abbrev", "--no-renames", "-z", "--format=%x01%H %s")
_NO_BLOB = re.compile("0+")
_MOST_RENAMES = 6  # of one file


class FileEdit(NamedTuple):
    path: str
    before: str  # a blob, or empty if there was no file
    after: str


@dataclass(frozen=True)
class Commit:
    id: str
    title: str
    edits: tuple[FileEdit, ...]

    @property
    def is_fix(self) -> bool:
        return bool(_FIX.search(self.title)) and not _NO_FIX.search(self.title)

    @property
    def pull_request(self) -> int | None:
        numbers = re.findall(r"\(#(\d+)\)", self.title)
        return int(numbers[-1]) if numbers else None


class History:
    """All commits up to `tip`. Only those blobs are read, or fetched, that a caller asks about."""

    def __init__(self, repository: Path, tip: str) -> None:
        self.repository, self.tip = repository, tip

    def fixes_of(self, paths: Iterable[str]) -> Iterator[tuple[Commit, FileEdit, str]]:
        """Yield each fix's edit to one of the files, with the name that the file has now."""
        waiting, seen = {path: {path} for path in paths}, set[str]()
        tips = [self.tip]
        for _ in range(_MOST_RENAMES):
            if not waiting:
                return
            seen |= waiting.keys()
            births: dict[str, list[str]] = {}
            for commit in self._log("--no-merges", "--full-history", tips=tips, paths=waiting):
                for edit in (edit for edit in commit.edits if edit.path in waiting):
                    if not edit.before:
                        births.setdefault(commit.id, []).append(edit.path)
                    elif edit.after and commit.is_fix:
                        yield from ((commit, edit, now) for now in waiting[edit.path])
            renames = [item for item in self._renames(births) if item[1] not in seen and item[2] in waiting]
            tips, waiting = (
                [commit for commit, _, _ in renames],
                {old: waiting[new] for _, old, new in renames},
            )

    def whole(self, commits: Iterable[str]) -> list[Commit]:
        """Return the commits with their edits to every file."""
        return list(self._log("--no-walk", tips=ids)) if (ids := list(commits)) else []

    def patches(self, edits: Iterable[tuple[Commit, FileEdit]]) -> dict[tuple[str, str], list[str]]:
        """Return the lines that each edit added and removed, with their signs, by its two blobs."""
        wanted = list(edits)
        fetch_blobs(self.repository, [blob for _, edit in wanted for blob in edit[1:]])
        found: dict[tuple[str, str], list[str]] = {}
        by_path: dict[str, list[str]] = {}
        for commit, edit in wanted:
            by_path.setdefault(edit.path, []).append(commit.id)
        for path, ids in by_path.items():
            options = ("diff-tree", "--stdin", "-p", "-U0", "--full-index", "--no-renames", "--", path)
            text = self._git(*options, lines=dict.fromkeys(ids)).decode(errors="replace")
            for before, after, body in re.findall(
                r"(?m)^index (\w+)\.\.(\w+).*\n.*\n.*\n((?:[-+@\\].*\n)*)", text
            ):
                found[before, after] = [line for line in body.split("\n") if line.startswith(("+", "-"))]
        return found

    def shallow_since(self) -> str:
        """Say how far back a shallow clone goes. Empty for a whole one."""
        if self._git("rev-parse", "--is-shallow-repository").strip() != b"true":
            return ""
        dates = self._git("log", "--no-show-signature", "--format=%cs", self.tip).decode().split()
        return f"{len(dates):,} commit{'s' * (len(dates) > 1)}, back to {min(dates)}"

    def _renames(self, births: dict[str, list[str]]) -> Iterator[tuple[str, str, str]]:
        """Yield the commit, the old name and the new one, of each file that came from a deleted one."""
        gone = {
            commit: [edit for edit in commit.edits if not edit.after or edit.path in births[commit.id]]
            for commit in self.whole(births)
            if not all(edit.after for edit in commit.edits)
        }
        fetch_blobs(self.repository, (edit.before or edit.after for own in gone.values() for edit in own))
        for commit, edits in gone.items():
            options = ("diff-tree", "-r", "-M", "-z", "--no-commit-id", "--name-status", "--diff-filter=R")
            fields = os.fsdecode(self._git(*options, commit.id, "--", *(edit.path for edit in edits))).split(
                "\0"
            )
            yield from ((commit.id, *names) for names in zip(fields[1::3], fields[2::3], strict=True))

    def _log(self, *options: str, tips: Iterable[str], paths: Iterable[str] = ()) -> Iterator[Commit]:
        text = os.fsdecode(self._git(*_LOG, *options, "--stdin", lines=[*tips, "--", *paths]))
        for entry in text.split("\x01")[1:]:
            head, *fields = entry.split("\0")
            blobs = (
                ["" if _NO_BLOB.fullmatch(blob) else blob for blob in raw.split()[2:4]]
                for raw in fields[:-1:2]
            )
            edits = (FileEdit(path, *pair) for path, pair in zip(fields[1::2], blobs, strict=True))
            commit, _, title = head.partition(" ")
            yield Commit(commit, title, tuple(edits))

    def _git(self, *arguments: str, lines: Iterable[str] = ()) -> bytes:
        given = os.fsencode("".join(f"{line}\n" for line in lines))
        return git(self.repository, "--literal-pathspecs", *arguments, stdin=given)
