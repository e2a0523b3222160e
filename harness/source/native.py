"""Changes to the C++ and CUDA of a source tree, which runs with the compiled parts of another."""

from __future__ import annotations

import os
from pathlib import Path

from vllm_harness.records.changed import Untested
from vllm_harness.targets.git import blob_name, git
from vllm_harness.targets.target import Target

SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".inl")
NOT_BUILT = "C++ or CUDA, which was not built"
_ROOTS = ("csrc", "cmake", "CMakeLists.txt")


def unbuilt_changes(base: Target, head: Target) -> list[Untested] | None:
    """None if the head has such sources and the base has none to compare them with."""
    if not head.base:
        return []
    old, new = _sources(base), _sources(head)
    if new and not old and not base.base:
        return None
    names = (name for name in old.keys() | new.keys() if not name.endswith((".md", ".pyc")))
    return [Untested(name, NOT_BUILT) for name in sorted(names) if old.get(name) != new.get(name)]


def _sources(target: Target) -> dict[str, str]:
    """Each file with the name that git gives to its content."""
    if target.commit:
        repository = Path(target.name.removesuffix(f"@{target.commit}"))
        listing = git(repository, "ls-tree", "-r", "-z", target.commit, "--", *_ROOTS)
        entries = (os.fsdecode(entry).split("\t", 1) for entry in listing.split(b"\0")[:-1])
        return {path: header.split()[2] for header, path in entries if header.startswith("100")}
    root = Path(target.name) if target.base else target.package.parent
    paths = (path for name in _ROOTS for path in (root / name, *(root / name).rglob("*")))
    return {
        str(path.relative_to(root)): blob_name(path)
        for path in paths
        if path.is_file() and not path.is_symlink()
    }
