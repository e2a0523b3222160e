"""Installs into the cache what a source tree requires and its base lacks. The base is never changed."""

from __future__ import annotations

import hashlib
import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import cache_folder
from vllm_harness.targets.fingerprints import mark_of
from vllm_harness.targets.release_prints import release_prints
from vllm_harness.targets.releases import Say
from vllm_harness.targets.target import Target

# The base's binaries were built against these.
_KEPT = re.compile(r"vllm|torch(vision|audio)?|triton|nvidia-(cuda-runtime|cublas|nccl|cudnn-cu).*")
_LISTING = """
import importlib.metadata, json
print(json.dumps([[item.name, item.version] for item in importlib.metadata.distributions()]))
"""


def extras_for(requirements: Sequence[Requirement], base: Target, say: Say) -> Path | None:
    """Return the folder that holds them, or None if the base lacks nothing that can be installed."""
    # A release's own requirements are met, but for those that its setup.py leaves out.
    shared = release_prints().get(base.version, frozenset())
    wanted = [
        item
        for item in requirements
        if mark_of(item) not in shared and not item.url and (not item.marker or item.marker.evaluate())
    ]
    try:
        return install_beside(wanted, base, say, "what the tree requires and its base lacks")
    except HarnessError as error:
        say(f"Going on without them: {error}")
        return None


def install_beside(wanted: Sequence[Requirement], base: Target, say: Say, what: str) -> Path | None:
    """Return a folder in the cache with those that the base lacks, or None if it lacks none."""
    installed = _installed(base.python) if wanted else {}
    lacking = sorted(str(item) for item in wanted if not _is_met(item, installed))
    if not lacking:
        return None
    key = hashlib.sha256(json.dumps([str(base.python), installed, lacking], sort_keys=True).encode())
    folder = cache_folder("extras") / key.hexdigest()[:20]
    if not folder.exists():
        say(f"Installing into the cache {what}: {', '.join(lacking)}")
        _install(lacking, installed, base.python, folder)
    return folder


def is_tied_to_binaries(requirement: Requirement) -> bool:
    return bool(_KEPT.fullmatch(canonicalize_name(requirement.name)))


def _is_met(requirement: Requirement, installed: dict[str, str]) -> bool:
    name = canonicalize_name(requirement.name)
    is_there = name in installed and requirement.specifier.contains(installed[name], prereleases=True)
    return is_there or is_tied_to_binaries(requirement)


def _installed(python: Path) -> dict[str, str]:
    listed = json.loads(_output([str(python), "-B", "-E", "-c", _LISTING]).stdout.splitlines()[-1])
    return {canonicalize_name(name): version for name, version in reversed(listed) if name}


def _install(lacking: list[str], installed: dict[str, str], python: Path, folder: Path) -> None:
    """uv resolves them, keeping the base's versions where it can. What then differs goes into the folder."""
    uv, options = [find_uv_bin(), "--color", "never", "pip"], ["--python", str(python), "--only-binary=:all:"]
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        wanted, pins, partial = (Path(scratch, name) for name in ("wanted.in", "pins.txt", "packages"))
        wanted.write_text("\n".join(lacking))
        pins.write_text("".join(f"{name}=={version}\n" for name, version in installed.items()))
        _output([*uv, "compile", *options, str(wanted), "--output-file", str(pins)])
        resolved = re.findall(r"(?m)^([\w.-]+)==(\S+)", pins.read_text())
        new = [
            f"{name}=={version}"
            for name, version in resolved
            if not _is_met(Requirement(f"{name}=={version}"), installed)
        ]
        _output([*uv, "install", *options, "--no-deps", "--target", str(partial), *new])
        try:
            partial.rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another run installed the same first
                raise


def _output(command: list[str]) -> subprocess.CompletedProcess[str]:
    # From the root folder, so that a project's own uv settings do not apply.
    result = subprocess.run(command, input="", capture_output=True, text=True, errors="replace", cwd="/")
    if result.returncode:
        raise HarnessError(" ".join(result.stderr.split())[-400:])
    return result
