"""Source trees as targets: a folder of links to the tree's files, and to the base's compiled parts."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from vllm_harness.files.cache import cache_folder
from vllm_harness.files.writing import write_atomically
from vllm_harness.targets.target import Target

# Paths are relative to the root of a tree, such as "vllm/config/vllm.py".
Files = dict[str, Path]


def package_files(package: Path) -> Files:
    files: Files = {}
    for folder, subfolders, names in os.walk(package, followlinks=True):
        # A link to a folder above would be followed without end.
        here = Path(folder).resolve()
        subfolders[:] = [
            name
            for name in subfolders
            if name != "__pycache__" and not here.is_relative_to((here / name).resolve())
        ]
        prefix = "vllm" + folder[len(str(package)) :]
        files.update({f"{prefix}/{name}": Path(folder, name) for name in names})
    return files


def overlay_target(files: Files, base: Target, name: str, commit: str = "") -> Target:
    borrowed = {path: real for path, real in package_files(base.package).items() if _is_built(path)}
    package = _link_tree(borrowed | files) / "vllm"
    return Target(name, base.python, package, base.version, base=base.base or base, commit=commit)


def edited_target(target: Target, edits: Mapping[str, str]) -> Target:
    """`target` with some files given new text. The target's own files are not touched."""
    files = package_files(target.package) | {path: store_blob(text.encode()) for path, text in edits.items()}
    package = _link_tree(files) / "vllm"
    return Target(str(package.parent), target.python, package, target.version, base=target.base or target)


def blob_path(digest: str) -> Path:
    return cache_folder("blobs") / digest


def store_blob(content: bytes, digest: str = "") -> Path:
    """Stored by content, so that trees that share a file also share its cached bytecode."""
    path = blob_path(digest or hashlib.sha256(content).hexdigest())
    if not path.exists():
        write_atomically(path, content, durable=False)
    return path


def _is_built(path: str) -> bool:
    """What only a build makes. Borrowing anything more would bring deleted modules back."""
    return (
        path.endswith(".so")
        or path == "vllm/_version.py"
        or path.startswith(("vllm/third_party/", "vllm/vllm_flash_attn/"))
    )


def _with_whole_folders(files: Files) -> Files:
    """One link for each subpackage that is exactly a folder on disk: thousands of links take seconds."""
    groups: dict[str, Files] = {}
    for path, real in files.items():
        groups.setdefault("/".join(path.split("/")[:2]), {})[path] = real
    links: Files = {}
    for name, members in groups.items():
        path, real = next(iter(members.items()))
        inner = path.removeprefix(name)
        folder = Path(str(real).removesuffix(inner))
        on_disk = package_files(folder) if inner and str(real).endswith(inner) else {}
        links |= {name: folder} if set(on_disk.values()) == set(members.values()) else members
    return links


def _link_tree(files: Files) -> Path:
    listing = "\0".join(f"{path}\0{real}" for path, real in sorted(files.items()))
    root = cache_folder("overlays") / hashlib.sha256(os.fsencode(listing)).hexdigest()[:20]
    if root.exists():
        return root
    partial = Path(tempfile.mkdtemp(dir=root.parent, prefix=".partial-"))
    try:
        links = _with_whole_folders(files)
        for folder in {Path(path).parent for path in links}:
            (partial / folder).mkdir(parents=True, exist_ok=True)
        for path, real in links.items():
            (partial / path).symlink_to(real)
        partial.rename(root)
    except OSError:
        if not root.exists():  # otherwise another run made the same tree first
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return root
