"""The targets that lie between two releases, or between two commits of one checkout."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import cache_folder
from vllm_harness.targets.git import git, resolve_commit
from vllm_harness.targets.releases import Say, is_installed, resolve_alone
from vllm_harness.targets.resolve import split_git_reference
from vllm_harness.targets.target import release_numbers

_FINAL_RELEASE = re.compile(r"\d+(\.\d+){2,3}")


@dataclass(frozen=True)
class Step:
    spec: str  # for `resolve_target`
    label: str


def steps_between(first: str, second: str, say: Say) -> list[Step]:
    """Oldest first, with both ends, whichever of them is given first."""
    versions = [spec.removeprefix("v") for spec in (first, second)]
    if all(map(_FINAL_RELEASE.fullmatch, versions)):
        oldest, newest = sorted(versions, key=release_numbers)
        return [Step(version, version) for version in (oldest, *_releases(oldest, newest, say), newest)]
    one, other = split_git_reference(first), split_git_reference(second)
    if not (one and other and one[0].resolve() == other[0].resolve()):
        raise HarnessError("GOOD and BAD must be two release numbers, or PATH@GITREF twice with one PATH")
    return _commits(one[0], resolve_commit(*one), resolve_commit(*other))


def _releases(oldest: str, newest: str, say: Say) -> list[str]:
    folders = cache_folder("releases").iterdir()
    found = {path.name for path in folders if _FINAL_RELEASE.fullmatch(path.name) and is_installed(path)}
    version = newest
    while release_numbers(version) > release_numbers(oldest):
        if (earlier := _release_before(version)) is None:
            say(f"The package index gave no release before {version}, so only installed ones are tried")
            break
        found.add(version := earlier)
    return sorted(
        (name for name in found if release_numbers(oldest) < release_numbers(name) < release_numbers(newest)),
        key=release_numbers,
    )


def _release_before(version: str) -> str | None:
    earlier = _FINAL_RELEASE.match(resolve_alone(f"vllm<{version}").get("version", ""))
    return earlier[0] if earlier else None


def _commits(repository: Path, one: str, other: str) -> list[Step]:
    """Along first parents, so that a merge that undoes a fix is itself the answer."""
    ancestor = git(repository, "merge-base", "--independent", one, other).decode().split()
    if len(ancestor) > 1:
        raise HarnessError(f"neither {one[:12]} nor {other[:12]} descends from the other")
    newest = ancestor[0]
    oldest = other if newest == one else one
    between = git(repository, "rev-list", "--first-parent", "--reverse", f"{oldest}..{newest}", "--", "vllm")
    # Where the newest commit leaves vllm/ alone, the last one that touches it stands for it.
    commits = [oldest, *(between.decode().split() or [newest])]
    return [Step(f"{repository}@{commit}", _title(repository, commit)) for commit in commits]


def _title(repository: Path, commit: str) -> str:
    subject = git(repository, "log", "-1", "--no-show-signature", "--format=%s", commit)
    return f"{commit[:12]} ({subject.decode(errors='replace').strip()})"
