"""Source trees as targets: a folder of links to the tree's files, and to the base's compiled parts."""

from __future__ import annotations

import dataclasses
import fnmatch
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_harness.files.cache import cache_folder
from vllm_harness.files.writing import write_atomically
from vllm_harness.targets.target import Target

# Paths are relative to the root of a tree, such as "vllm/config/vllm.py".
Files = dict[str, Path]

# For a tree that has no .gitignore. Borrowing anything more would bring deleted modules back.
_USUALLY_BUILT = (
    *(f"vllm/third_party/{name}" for name in ("deep_gemm", "fmha_sm100", "tml_fa4", "triton_kernels")),
    "vllm/third_party/flashmla/flash_mla_interface.py",
    "vllm/vllm_flash_attn",
)
_BESIDE_BUILT = re.compile(r"/\.|vllm_flash_attn/(__init__|flash_attn_interface)\.py$")  # these are source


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


def overlay_target(files: Files, base: Target, name: str, built: Sequence[str] = ()) -> Target:
    """`built` are the patterns of the tree's .gitignore, which tell what a build makes beside binaries."""
    lent, borrowed = package_files(base.package), dict[str, Path]()
    for pattern in built or _USUALLY_BUILT:
        matching = re.compile(fnmatch.translate(pattern.rstrip("/*") + "/*")).match
        own = [path for path in files if matching(f"{path}/") and not _BESIDE_BUILT.search(path)]
        borrowed |= {} if own else {path: real for path, real in lent.items() if matching(f"{path}/")}
    borrowed = {path: real for path, real in borrowed.items() if not _BESIDE_BUILT.search(path)}
    borrowed |= {
        path: real for path, real in lent.items() if path.endswith(".so") or path == "vllm/_version.py"
    }
    package = _link_tree(borrowed | files) / "vllm"
    return Target(name, base.python, package, base.version, base=base.base or base)


def edited_target(target: Target, edits: Mapping[str, str]) -> Target:
    """`target` with some files given new text. The target's own files are not touched."""
    files = package_files(target.package) | {path: store_blob(text.encode()) for path, text in edits.items()}
    package = _link_tree(files) / "vllm"
    return dataclasses.replace(
        target, name=str(package.parent), package=package, base=target.base or target, commit=""
    )


def blob_path(digest: str) -> Path:
    return cache_folder("blobs") / digest


def store_blob(content: bytes, digest: str = "") -> Path:
    """Stored by content, so that trees that share a file also share its cached bytecode."""
    path = blob_path(digest or hashlib.sha256(content).hexdigest())
    if not (path.exists() and path.read_bytes() == content):
        write_atomically(path, content, durable=False)
    return path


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
