"""From what a user types after `--vllm` to a target."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
import shutil
import sys
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import hold
from vllm_harness.targets.bases import choose_base
from vllm_harness.targets.environments import environment_target
from vllm_harness.targets.extras import extras_for
from vllm_harness.targets.fingerprints import distance
from vllm_harness.targets.git import resolve_commit
from vllm_harness.targets.overlay import overlay_target
from vllm_harness.targets.releases import RELEASE, Say, release_target, releases_folder
from vllm_harness.targets.source_tree import SourceTree
from vllm_harness.targets.target import PINNED_RELEASE, Target

_FEW_DIFFERENCES = 20  # requirements and schemas; a changed one counts twice


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def resolve_target(spec: str | None = None, base: str | None = None, say: Say = _to_stderr) -> Target:
    """`base` lends compiled parts and dependencies to a source tree, which otherwise chooses its own."""
    found = _find(spec, say)
    return found if isinstance(found, Target) else _on_base(found, _base_for(found, base, say), say)


def resolve_pair(head: str | None, old: str | None, base: str | None, say: Say) -> tuple[Target, Target]:
    """Resolve the two sides of a change. Source trees that need nearly the same things share one base."""
    first, second = _find(head, say), _find(old, say)
    chosen = first if isinstance(first, Target) else _on_base(first, _base_for(first, base, say), say)
    if isinstance(second, Target):
        return chosen, second
    is_near = isinstance(first, SourceTree) and (
        distance(first.declarations.fingerprint(), second.declarations.fingerprint()) <= _FEW_DIFFERENCES
    )
    lender = chosen.base if is_near and chosen.base else _base_for(second, base, say)
    return chosen, _on_base(second, lender, say)


def _base_for(tree: SourceTree, base: str | None, say: Say) -> Target:
    if base:
        return resolve_target(base, say=say)
    here = importlib.util.find_spec("vllm")
    if here and here.origin and Path(here.origin).resolve().is_relative_to(tree.root.resolve()):
        return resolve_target(say=say)  # the tree is installed in this environment, which is made for it
    return choose_base(tree, lambda: resolve_target(say=say), say)


def _on_base(tree: SourceTree, base: Target, say: Say) -> Target:
    declared = tree.declarations
    target = overlay_target(tree.files, base, tree.name, declared.ignored)
    is_built = any(path.endswith(".so") for path in tree.files)
    return dataclasses.replace(
        target,
        commit=tree.commit,
        extras=extras_for(declared.requirements, base, say) or base.extras,
        schemas=None if is_built else declared.schemas,
    )


def _find(spec: str | None, say: Say) -> Target | SourceTree:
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
        return SourceTree(path)
    if (path / "bin" / "python").exists():
        return environment_target(path / "bin" / "python", str(path))
    if path.is_dir():
        raise HarnessError(f"{spec} holds no vLLM: it has neither vllm/__init__.py nor bin/python")
    if reference := split_git_reference(spec):
        tree = SourceTree(reference[0], resolve_commit(*reference))
        tree.files  # noqa: B018  # a commit that holds no vLLM is refused before a base is installed
        return tree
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
