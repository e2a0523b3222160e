"""From what a user types after `--vllm` to a target."""

from __future__ import annotations

import importlib.util
import re
import shutil
import sys
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import hold
from vllm_harness.targets.environments import environment_target
from vllm_harness.targets.git import commit_files, resolve_commit
from vllm_harness.targets.overlay import overlay_target, package_files
from vllm_harness.targets.releases import RELEASE, Say, release_target, releases_folder
from vllm_harness.targets.target import PINNED_RELEASE, Target


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def resolve_target(spec: str | None = None, base: str | None = None, say: Say = _to_stderr) -> Target:
    """`base` lends compiled parts and dependencies to a source tree; other targets have their own."""
    if spec is None:
        if importlib.util.find_spec("vllm"):
            return environment_target(Path(sys.executable), sys.executable)
        return release_target(PINNED_RELEASE, say)
    if release := RELEASE.fullmatch(spec):
        return release_target(release[1], say)
    # Not resolved: a virtual environment's python is a link, and is that environment only by its own name.
    path = Path(spec).expanduser().absolute()
    for folder in (path, *path.parents):
        if folder.parent == releases_folder():  # a cached release, by its path
            hold(folder)
    if path.is_file():
        return environment_target(path, str(path))
    if (path / "vllm" / "__init__.py").is_file():
        return overlay_target(package_files(path / "vllm"), resolve_target(base, say=say), str(path))
    if (path / "bin" / "python").exists():
        return environment_target(path / "bin" / "python", str(path))
    if path.is_dir():
        raise HarnessError(f"{spec} holds no vLLM: it has neither vllm/__init__.py nor bin/python")
    if reference := split_git_reference(spec):
        repository, commit = reference[0], resolve_commit(*reference)
        files = commit_files(repository, commit)
        return overlay_target(files, resolve_target(base, say=say), f"{repository}@{commit}", commit)
    if executable := shutil.which(spec):
        return environment_target(Path(executable).absolute(), executable)
    raise HarnessError(
        f"the target {spec!r} is not a release number (such as {PINNED_RELEASE}), a Python executable, "
        "a virtual environment, a source tree or PATH@GITREF"
    )


def split_git_reference(spec: str) -> tuple[Path, str] | None:
    """Both a path and a reference may hold "@", so the split is wherever the left side is a folder."""
    for at in reversed([match.start() for match in re.finditer("@", spec)]):
        repository = Path(spec[:at]).expanduser().absolute()
        if at and repository.is_dir():
            return repository, spec[at + 1 :]
    return None
