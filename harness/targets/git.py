"""Reads commits out of a repository without touching its work tree or index."""

from __future__ import annotations

import hashlib
import io
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.targets.overlay import Files, blob_path, store_blob

_PACKAGE = re.compile("vllm/.*", re.DOTALL)


def git(repository: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    command = ["git", "--no-optional-locks", "-C", str(repository), *arguments]
    try:
        result = subprocess.run(command, input=stdin, capture_output=True)
    except FileNotFoundError:
        raise HarnessError("git is not installed, and reading commits needs it") from None
    if result.returncode:
        raise HarnessError(f"git failed in {repository}: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


def resolve_commit(repository: Path, ref: str) -> str:
    git(repository, "rev-parse", "--git-dir")
    try:
        return (
            git(repository, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
        )
    except HarnessError:
        raise HarnessError(f"{repository} has no commit named {ref!r}") from None


def commit_files(repository: Path, commit: str, wanted: re.Pattern[str] = _PACKAGE) -> Files:
    """Return the commit's files whose paths match, each as a path in the cache."""
    digests = {}
    for entry in git(repository, "ls-tree", "-r", "-z", commit).split(b"\0")[:-1]:
        header, path = os.fsdecode(entry).split("\t", 1)
        _, kind, digest = header.split()
        if kind == "blob" and wanted.fullmatch(path) and ".." not in Path(path).parts:
            digests[path] = digest
    if wanted is _PACKAGE and "vllm/__init__.py" not in digests:
        raise HarnessError(f"commit {commit[:12]} of {repository} holds no vllm/ package")
    missing = {digest for digest in digests.values() if not _is_stored(digest)}
    for digest, content in read_blobs(repository, missing).items():
        store_blob(content, digest)
    return {path: blob_path(digest) for path, digest in digests.items()}


def read_blobs(repository: Path, names: Iterable[str]) -> dict[str, bytes]:
    fetch_blobs(repository, wanted := sorted(set(names)))
    stream, contents = io.BytesIO(git(repository, "cat-file", "--batch", stdin=_lines(wanted))), {}
    for name in wanted:
        if not (size := stream.readline().split()[-1]).isdigit():
            raise HarnessError(f"{repository} lacks some of the files of its commits; fetch it in full")
        contents[name] = stream.read(int(size) + 1)[:-1]
    return contents


def fetch_blobs(repository: Path, names: Iterable[str]) -> None:
    """In a blobless clone, fetch those that it lacks in one request. git would make one for each."""
    settings = git(repository, "config", "--list").decode(errors="replace")
    promisor = re.search(r"(?m)^remote\.(.+)\.promisor=true$|^extensions\.partialclone=(.+)$", settings)
    if not promisor or not (wanted := set(names)):
        return
    present = git(repository, "cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objectname)")
    if missing := wanted - set(present.decode().split()):
        options = (
            "--quiet",
            "--no-tags",
            "--no-write-fetch-head",
            "--recurse-submodules=no",
            "--filter=blob:none",
        )
        fetch = ("-c", "fetch.negotiationAlgorithm=noop", "fetch", *options, "--stdin", "--")
        git(repository, *fetch, promisor[1] or promisor[2], stdin=_lines(missing))


def _lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


def blob_name(path: Path, algorithm: str = "sha1") -> str:
    """Return the name that git gives a file with this content."""
    content = path.read_bytes()
    return hashlib.new(algorithm, b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest()


def _is_stored(digest: str) -> bool:
    """Whether the cache has the blob, undamaged."""
    path = blob_path(digest)
    return path.exists() and blob_name(path, "sha1" if len(digest) == 40 else "sha256") == digest
